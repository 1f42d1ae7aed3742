import json
import os
import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from surefoot import InputError
from surefoot._cli.check import check
from surefoot.data._registry import checked, read_dataset
from tests.data.tasks import TASKS, add_sample
from tests.data.trees import exif, findings, first_row, flat, open_dataset, save, stripes


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(root, **options):
    """The report, and how many samples were read for it."""
    calls = []
    options["progress"] = lambda done, total: calls.append(done)
    return open_dataset(root, **options).report, len(calls)


def test_every_fault_is_reported_by_file(tmp_path):
    flat(tmp_path, [0, 1], [0, 9], [255, 255], *[[0, 1]] * 6, classes="a\nb\nnever")
    save(tmp_path / "masks/3.png", stripes([0, 1, 1]))
    (tmp_path / "images/4.png").write_bytes(b"<html>")
    (tmp_path / "masks/5.png").write_bytes(b"")
    (tmp_path / "masks/6.png").unlink()
    (tmp_path / "images/7.png").unlink()
    save(tmp_path / "images/8.jpg", stripes([0, 1]))
    report, _ = run(tmp_path)
    found = {
        item.file.relative_to(tmp_path).as_posix(): f"{item.severity} {item.problem}"
        for item in report.findings
    }
    assert found == {
        "masks/1.png": "error value 9 is not in the label map (0..2, 255)",
        "masks/2.png": "warning has only ignored pixels",
        "masks/3.png": "error the mask's size is 3x4, but its image 3.png is 2x4",
        "images/4.png": "error is not a readable image (JPEG, PNG, BMP, GIF, PPM, TIFF, WEBP)",
        "masks/5.png": "error is empty",
        "images/6.png": "error has no mask",
        "masks/7.png": "warning has no image, so it is left out",
        "images/8.png": "error has the same name as 8.jpg, so it is unclear which to use",
        ".": "warning 1 of 3 classes never occur in training: never",
    }
    with pytest.raises(InputError, match=r"(?s)6 errors.*masks/1\.png.*and 1 more"):
        report.raise_for_errors()
    with pytest.raises(InputError, match=r"3\.png: the mask's size"):
        first_row(open_dataset(tmp_path), 3)


def test_one_value_too_many_suggests_that_0_is_unlabelled(tmp_path):
    flat(tmp_path, range(151), classes="\n".join(f"c{index}" for index in range(150)))
    with pytest.raises(InputError, match=r"values run 0\.\.150 for 150 classes: 0 is probably unlabelled"):
        run(tmp_path)[0].raise_for_errors()


def test_exif_rotation_against_the_mask(tmp_path):
    flat(tmp_path, [0, 1])
    save(tmp_path / "images/0.png", np.zeros((2, 4, 3), np.uint8), exif=exif(6))
    assert (findings(tmp_path, "error"), first_row(open_dataset(tmp_path))) == ([], [0, 1])
    save(tmp_path / "images/0.png", np.zeros((4, 2, 3), np.uint8), exif=exif(6))
    assert "EXIF rotation that the mask lacks" in findings(tmp_path, "error")[0]
    save(tmp_path / "masks/0.png", stripes([0, 1]), exif=exif(6))
    assert (findings(tmp_path, "error"), first_row(open_dataset(tmp_path))) == ([], [0] * 4)
    save(flat(tmp_path, [0, 1]) / "images/0.png", np.zeros((4, 2, 3), np.uint8), exif=exif(3))
    assert any("EXIF rotation" in text for text in findings(tmp_path, "warning"))


def test_cache_rereads_only_what_changed(tmp_path, cache):
    root = flat(tmp_path / "data", [0, 1], [0, 1], [0, 1], classes="a\nb\nc")
    files = set(root.rglob("*"))
    (first, reads), (second, rereads) = run(root), run(root)
    assert (first.cached, reads, second.cached, rereads) == (False, 3, True, 0)
    assert first.to_json() | {"cached": True} == second.to_json()
    assert set(root.rglob("*")) == files
    assert (run(root, only="train")[1], run(root, only="train")[1], run(root)[1]) == (3, 0, 0)

    mask = root / "masks/1.png"
    before = mask.stat()
    os.utime(save(mask, stripes([0, 3])), ns=(before.st_atime_ns, before.st_mtime_ns))
    report, reads = run(root)
    assert (report.ok, report.cached, reads) == (False, False, 1)

    report, reads = run(flat(root, classes="a\nb\nc\nd"))
    assert (report.ok, report.class_pixels["train"], reads) == (True, (12, 8, 0, 4), 0)


def test_corrupt_cache_is_read_again(tmp_path, cache):
    root = flat(tmp_path / "data", [0, 1])
    expected = run(root)
    (stored,) = cache.glob("checks/*.v?")
    content = stored.read_bytes()
    for damaged in (b"", content[:-9], content.replace(b"[4,4]", b"[4,5]")):
        stored.write_bytes(damaged)
        assert run(root) == expected


@pytest.mark.parametrize("task", TASKS)
def test_a_check_that_is_stopped_carries_on_where_it_was(task, tmp_path, cache):
    for number in range(9):
        add_sample(task, tmp_path / "data", number)
    left = {}

    def stop(done, total):
        if done == 4:  # What is on the disk now is what a kill would leave.
            left.update({path: path.read_bytes() for path in cache.glob("checks/*.v?")})
            raise KeyboardInterrupt

    def reads():
        totals = [0]
        report = checked(
            read_dataset(tmp_path / "data", task, None), lambda _, total: totals.append(total)
        ).report
        return totals[-1], report.to_json() | {"cached": None}

    with pytest.raises(KeyboardInterrupt):
        checked(read_dataset(tmp_path / "data", task, None), stop)
    after_ctrl_c = reads()
    ((path, content),) = left.items()
    path.write_bytes(content + content[:80])  # with a torn end
    after_kill, again = reads(), reads()
    path.unlink()
    whole = reads()
    assert (after_ctrl_c[0] <= 5, after_kill[0] <= 5, again[0], whole[0]) == (True, True, 0, 9)
    assert after_ctrl_c[1] == after_kill[1] == whole[1]


def test_inference_and_check_share_one_read_even_with_no_writable_cache(tmp_path, cache):
    cache.write_text("a file where the folder should be")
    report, reads = run(flat(tmp_path / "data", [0, 1], [0, 2]))
    assert (report.ok, report.cached, reads) == (True, False, 2)


def test_ranks_at_once_read_the_dataset_once(tmp_path, cache):
    root = flat(tmp_path / "data", *[[0, 1]] * 9)
    script = (
        "import sys\n"
        "from surefoot.data import open_dataset\n"
        "print(open_dataset(sys.argv[1]).report.cached, 'torch' in sys.modules)"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", script, root], stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(rank.communicate()[0].strip() for rank in ranks) == [b"False False", b"True False"]


def command(*arguments, charset="utf-8"):
    app = typer.Typer()
    app.command()(check)
    return CliRunner(charset).invoke(app, list(map(str, arguments)))


def test_command_prints_names_as_plain_text(tmp_path):
    flat(tmp_path, [0, 1], classes="[/bold] :smile: a\n[red]b")
    save(tmp_path / "masks/[blink]\x1b[2J.png", stripes([0]))
    result = command(tmp_path)
    assert result.exit_code == 0
    for text in ("[/bold] :smile: a", "[red]b", r"[blink]\x1b[2J.png", "50.00%"):
        assert text in result.stdout


def test_command_survives_an_ascii_terminal(tmp_path):
    result = command(flat(tmp_path, [0, 1], classes="forêt\nsky"), charset="ascii")
    assert result.exit_code == 0
    assert r"for\xeat" in result.stdout


def test_command_prints_one_json_object_and_exits_2_on_errors(tmp_path):
    result = command(flat(tmp_path, [0, 7], classes="a\nb"), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["class_pixels"]) == (2, False, {"train": [4, 0]})
    assert report["findings"][0]["file"] == str(tmp_path / "masks/0.png")
