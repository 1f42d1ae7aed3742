import re
import runpy
from pathlib import Path

import pytest

from surefoot import InputError
from surefoot.models import add_segmenter
from tests.cli.program import no_report  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
LEAST_FIGURES = {"own_loop.py": 0.95, "new_dataset.py": 85, "new_model.py": 85}


@pytest.mark.usefixtures("no_report", "forgets_added_models")
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_learns(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(script), run_name="__main__")
    assert float(re.search(r"[\d.]+", capsys.readouterr().out)[0]) >= LEAST_FIGURES[script.name]


def test_a_built_in_model_cannot_be_replaced():
    with pytest.raises(InputError, match="one of Surefoot's models"):
        add_segmenter("icnet", print)
