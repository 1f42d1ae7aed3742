"""Commands on the folder that `surefoot demo` leaves."""

import json

from tests.cli.program import surefoot


def evaluate(demo, *words, data=None):
    return surefoot(
        "eval", demo / "run", "--data", data or demo / "data", "--json", "--device", "cpu", *words
    )


def scores(outcome):
    return json.loads(outcome.succeeded().out)


def predict(demo, out, *inputs):
    return surefoot("predict", demo / "run", *inputs, "--out", out, "--device", "cpu")
