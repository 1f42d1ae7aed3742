import json
from dataclasses import asdict, dataclass, field
from typing import Literal

import pytest

from surefoot import InputError
from surefoot._engine.overrides import override, parse_assignments


@dataclass(frozen=True)
class Settings:
    lr: float = field(default=0.1, metadata={"above": 0, "max": 1.0})
    steps: int = field(default=100, metadata={"min": 1})
    batch_size: int = 8
    amp: bool = True
    name: str = "run"
    weights: str | None = None
    schedule: Literal["poly", "one_cycle", "none"] | None = "poly"
    crop: tuple[int, int] | None = field(default=(64, 64), metadata={"min": 1})
    scale: tuple[float, float] = (0.5, 2.0)
    milestones: tuple[int, ...] = ()
    class_weights: Literal["balanced"] | tuple[float, ...] | None = field(default=None, metadata={"min": 0})

    def __post_init__(self):
        if self.scale[0] > self.scale[1]:
            raise InputError("scale runs backwards")


def typed(*words):
    return override(Settings(), parse_assignments(words))


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", ".5", 0.5),
        ("lr", "1", 1.0),
        ("steps", "1e4", 10_000),
        ("steps", "2.5E3", 2500),
        ("steps", "10_000", 10_000),
        ("steps", "010", 10),
        ("steps", "9007199254740993", 2**53 + 1),
        *[("amp", word, True) for word in ["true", "Yes", "ON", "1"]],
        *[("amp", word, False) for word in ["False", "no", "off", "0"]],
        *[("name", text, text) for text in ["none", "010", " a=b, c ", "[1]", "no", ""]],
        ("weights", "None", None),
        ("weights", "1e3", "1e3"),
        ("schedule", "One-Cycle", "one_cycle"),
        ("schedule", "none", "none"),
        ("schedule", "null", None),
        *[
            ("crop", text, (512, 1024))
            for text in ["512x1024", "512 X 1024", "512,1024", "[512, 1024]", "(512,1024)", "512 1024"]
        ],
        ("crop", "512", (512, 512)),
        ("crop", "none", None),
        ("scale", "0.5,2", (0.5, 2.0)),
        ("scale", "[1,2]", (1.0, 2.0)),
        ("milestones", "[]", ()),
        ("milestones", "1e3", (1000,)),
        ("class_weights", "balanced", "balanced"),
        ("class_weights", "1,0,2", (1.0, 0.0, 2.0)),
    ],
)
def test_reads_what_people_type(key, text, expected):
    assert repr(getattr(typed(f"{key}={text}"), key)) == repr(expected)  # repr tells 1 from 1.0 and True


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        *[("lr", value, "finite number") for value in ["nan", "inf", "", float("nan"), True, [0.1]]],
        ("lr", "1e999", "too large"),
        ("lr", "0,01", "with a point"),
        ("lr", "0", "above 0"),
        ("lr", 1.5, "at most 1.0"),
        ("steps", "1.5", "Round it to 1 or 2"),
        ("steps", "10,000", "thousands"),
        ("steps", "10.000", "thousands"),
        ("steps", "1e9999", "too large"),
        ("steps", "1:30", "whole number"),
        ("steps", "0", "at least 1"),
        ("amp", "maybe", "true or false"),
        ("name", 3, "text"),
        ("name", None, "not empty or null"),
        ("schedule", "cosine", "'poly' or 'one_cycle'"),
        ("crop", "1x2x3", "Give 2 values, not 3"),
        ("crop", "512x0", "each at least 1"),
        ("crop", "1,024", "inside a number"),
        ("scale", "0,5", "inside a number"),
        ("class_weights", "0,5 1,5", "inside a number"),
        ("class_weights", "0,5;1,5", "inside a number"),
        ("class_weights", "1,,2", "list of numbers"),
        ("class_weights", [1, -1], "each at least 0"),
    ],
)
def test_refusal_names_key_value_and_fix(key, value, words):
    with pytest.raises(InputError, match=words) as caught:
        override(Settings(), {key: value}, "a.yaml")
    error = caught.value
    assert str(error).startswith(f"a.yaml: {key} must be {error.allowed}")
    assert error.argument == key and error.value is value and error.hint


def test_keys_may_use_hyphens():
    assert typed("batch-size=2").batch_size == typed("--batch-size=2").batch_size == 2
    assert override(Settings(), {"batch-size": 2}) == Settings(batch_size=2)


def test_list_split_by_the_shell_is_rejoined():
    assert typed("crop=[512,", "1024]", "steps=3") == Settings(crop=(512, 1024), steps=3)


def test_unknown_key_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'batch_size'"):
        typed("batchsize=2")


@pytest.mark.parametrize("word", ["lr", "=3", ""])
def test_word_without_key_and_value_is_refused(word):
    with pytest.raises(InputError, match="key=value"):
        parse_assignments([word])


def test_conflicting_values_are_refused():
    with pytest.raises(InputError, match="twice"):
        parse_assignments(["batch-size=2", "batch_size=4"])
    with pytest.raises(InputError, match="twice"):
        override(Settings(), {"batch-size": 2, "batch_size": 4})


def test_the_dataclass_own_check_passes_through():
    with pytest.raises(InputError, match=r"^scale runs backwards$"):
        typed("scale=2.0,1.0")


@pytest.mark.parametrize(
    "original",
    [
        Settings(),
        Settings(lr=1e-7 / 3, amp=False, name="null", crop=None, class_weights=(1 / 3,), schedule=None),
        Settings(weights="é.pth", milestones=(1, 2**60), class_weights="balanced", schedule="none"),
    ],
)
def test_round_trip_through_json(original):
    other = Settings(steps=5, weights="other", milestones=(9,), class_weights=(2.0, 3.0))
    assert repr(override(other, json.loads(json.dumps(asdict(original))))) == repr(original)
