import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

import pytest
from annotated_types import Ge, Gt, Le, MinLen

from surefoot import InputError
from surefoot._engine.overrides import convert, override, parse_assignments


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


def test_bounds_may_be_annotated_and_fields_hidden():
    @dataclass(frozen=True)
    class Annotations:
        decay: Annotated[Literal["auto"] | float, Gt(0), Le(1)] = "auto"
        callback: "NeverImported" = field(default=print, metadata={"setting": False})  # noqa: F821

    assert override(Annotations(), {"decay": "1"}) == Annotations(decay=1.0, callback=print)
    assert override(Annotations(decay=1), {"decay": "Auto"}).decay == "auto"
    with pytest.raises(InputError, match=r"finite number \(above 0 and at most 1\)"):
        override(Annotations(), {"decay": 0})
    with pytest.raises(InputError, match="unknown setting") as caught:
        override(Annotations(), {"callback": len})
    assert caught.value.allowed == "decay"


def test_dotted_keys_and_nested_lists_split_by_the_shell():
    words = ["--model.head-width=8", "model.anchors=[[1,", "2],", "[3,", "4]]", "lr=1"]
    expected = {"model.head_width": "8", "model.anchors": "[[1, 2], [3, 4]]", "lr": "1"}
    assert parse_assignments(words) == expected


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Sequence[int], "512x1024", (512, 1024)),
        (Sequence[int], ["1", "010"], (1, 10)),
        (Sequence[int], 3, (3,)),
        (list[float], "[1, 2e-1]", [1.0, 0.2]),
        *[
            (Sequence[Sequence[float]], value, ((1.0, 2.0), (3.0, 4.0)))
            for value in ["[[1,2],[3,4]]", "((1, 2), (3, 4))", [["1", "2"], ["3", "4"]], [(1, 2), (3, 4)]]
        ],
        (Sequence[Sequence[int]], "[[1], []]", ((1,), ())),
        (Sequence[tuple[int, int]], "1x2, 3x4", ((1, 2), (3, 4))),
        (tuple[str, int], "[010, 010]", ("010", 10)),
        (tuple[str, ...], "car (big), 'van', 010", ("car (big)", "van", "010")),
        (Sequence[Literal["max", "box"]], "Max,box", ("max", "box")),
        (Sequence[str], "('a', 'b')", ("a", "b")),
        (Sequence[bool], "[yes, 0]", (True, False)),
        (Sequence, "[1, a, [2.0, none]]", (1, "a", [2.0, None])),
        (Sequence[int] | int, "3", 3),
        (Sequence[int] | None, None, None),
        (Optional[int], "null", None),  # noqa: UP045
        (None, "none", None),
        (int | float, "2.0", 2.0),
        (float | int, "2", 2),
        (bool | int, True, True),
        (Literal[18, 50], "50", 50),
        (str | PathLike[str] | None, Path("a/b"), "a/b"),
        (Path, "010", "010"),
        (str, "caf\udce9", "caf\udce9"),
        (dict[str, float], "{a: 1, 'b c': 2}", {"a": 1.0, "b c": 2.0}),
        (Mapping[int, Sequence[int]], {"1": ["2"]}, {1: (2,)}),
        (dict, {"a": "1", "b": "x"}, {"a": 1, "b": "x"}),
        (Annotated[Sequence[int], Ge(1)] | None, "1,2", (1, 2)),
        *[(Any, *pair) for pair in [("010", 10), ("1e-3", 0.001), ("False", False), ("none", None)]],
        *[
            (Any, same, same)
            for same in ["no", "nan", "512x1024", "a,b", "{x}", r"C:\new", "", (1, 2.0), print]
        ],
        (Any, "[[1,2.5],[a,true]]", [[1, 2.5], ["a", True]]),
        (Any, ["1", ["x"]], [1, ["x"]]),
        (Any, "{a:1}", {"a": 1}),
    ],
    ids=ascii,
)
def test_converts_to_what_a_constructor_asks_for(annotation, value, expected):
    assert repr(convert("option", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (Sequence[Sequence[float]], "[1, 2]", "a list of lists of numbers.*\n.*brackets of its own"),
        (Sequence[Sequence[float]], [1, 2], "brackets of its own"),
        (Sequence[Sequence[float]], "[[1,2],[3,4]", "Write a list as"),
        (Sequence[Sequence[float]], "[[0,5, 1,5]]", "inside a number"),
        (Sequence[tuple[int, int]], "[[1, 2, 3]]", "lists of 2 whole numbers.*\n.*not 3"),
        (Sequence[int], "1.5", "Round it"),
        (Sequence[str], None, "a list of names"),
        (Annotated[Sequence[int], Ge(1)], "1,0", "each at least 1"),
        (Annotated[Sequence[int], MinLen(2)], "1", "a list"),
        (Sequence[Annotated[float, Le(1)]], [2], "each at most 1"),
        (Annotated[int | str, Ge(1)], "0", "at least 1"),
        (dict[str, int], "a=1", "a dict"),
        (Path, 3, "text"),
        (Any, "[0,5, 2,0]", "inside a number"),
        pytest.param(Any, "[" * 5000 + "]", "Write a list as", id="deep"),
        (Settings, "x", "a Settings"),
    ],
    ids=ascii,
)
def test_convert_refuses_as_override_does(annotation, value, words):
    with pytest.raises(InputError, match=words) as caught:
        convert("model.option", value, annotation, "a.yaml")
    assert str(caught.value).startswith(f"a.yaml: model.option must be {caught.value.allowed}")


def test_splitting_words_does_not_wait_for_pydantic():
    code = "import sys, surefoot._cli; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
