"""UTF-8 is never misread, and a guess at any other unmarked text is announced."""

import json
import tarfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import surefoot
from surefoot.data import read_points
from surefoot.data._io.text import decode, read_text
from tests.cli import program
from tests.released.surface import RUNS


@pytest.fixture
def rotated(tmp_path):
    with tarfile.open(RUNS) as archive:
        archive.extractall(tmp_path, [each for each in archive if "rotated/data" in each.name], filter="data")
    return tmp_path / "rotated/data"


@pytest.mark.filterwarnings("error")
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12))
@example("€\n")
@example("§")
@example("# coding: cp1252\né")
def test_utf8_and_marked_text_are_read_exactly_however_short(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode(text.encode(encoding), Path("a.txt")) == text


@pytest.mark.parametrize("text", ["piéton", "vélo\r\ncafé\r\nStraße\r\n", "€ 1"])
def test_short_windows_1252_is_not_taken_for_utf16(text):
    with pytest.warns(UserWarning, match=r"^a\.txt: .* read as Windows-1252"):
        assert decode(text.encode("cp1252"), Path("a.txt")) == text


@pytest.mark.parametrize("content", [b"car\0\nroad\n", b"car\nroad\nsky\n\0\0\0", "、".encode("shift_jis")])
def test_damaged_text_and_unknown_encodings_are_refused(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(surefoot.InputError, match=r"a\.txt: is not .*\n.*UTF-8"):
        read_text(tmp_path / "a.txt")


@pytest.mark.parametrize(("name", "encoding"), [("汽车", "gbk"), ("машина", "cp1251")])
def test_every_check_lists_the_guessed_files_until_they_are_mended(rotated, name, encoding):
    files = [rotated / "classes.txt", rotated / "val/labelTxt/0000.txt"]
    texts = [f"{files[0].read_text()}{name}\n", f"# {name}\n{files[1].read_text()}"]

    def guessed():
        outcome = program.surefoot("check", rotated, "--json").succeeded()
        assert not outcome.err
        found = [each for each in json.loads(outcome.out)["findings"] if "UTF-8" in each["problem"]]
        assert all(each["severity"] == "warning" and "Save it as UTF-8" in each["hint"] for each in found)
        return [Path(each["file"]).name for each in found]

    for file, text in zip(files, texts, strict=True):
        file.write_text(text, encoding)
    assert guessed() == guessed() == ["classes.txt", "0000.txt"]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text, "utf-8")
    assert guessed() == []


def test_a_check_that_cannot_go_on_still_warns(rotated):
    (rotated / "classes.txt").write_text("Типы\n0 car\n1 bus\n", "cp1251")
    program.surefoot("check", rotated).failed("classes.txt: is not UTF-8", "has no number")


@pytest.mark.filterwarnings("error")
def test_a_clouds_comments_may_be_in_any_encoding(tmp_path):
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    text = f"ply\nformat ascii 1.0\ncomment 点群、\nelement vertex 1\n{properties}end_header\n1 2 3\n"
    (tmp_path / "a.ply").write_text(text, "shift_jis")
    assert read_points(tmp_path / "a.ply")[:, :3].tolist() == [[1, 2, 3]]


def test_a_command_names_the_first_guessed_files_and_counts_the_rest(tmp_path):
    for folder in ("labels", "results"):
        (tmp_path / folder).mkdir()
    for number in range(8):
        (tmp_path / f"labels/{number}.txt").write_text("0 0 9 0 9 9 0 9 vélo 0\n", "cp1252")
    (tmp_path / "results/Task1_vélo.txt").write_text("0 0.9 0 0 9 0 9 9 0 9\n")
    words = ["score", "dota", "--labels", tmp_path / "labels", "--results", tmp_path / "results"]
    *named, rest = program.surefoot(*words).succeeded().err.splitlines()
    assert len(set(named)) == 5
    assert all(line.startswith(f"warning: {tmp_path}/labels/") and "UTF-8" in line for line in named)
    assert rest.startswith("warning: the encoding of 3 more")
