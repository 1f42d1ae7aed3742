"""Each task's dataset as a stranger keeps it, through check, train, eval and predict."""

import json
import os
import shutil
from html.parser import HTMLParser

import pytest

from surefoot._demo import lidar as lidar_data
from surefoot._demo.points import generate_yards
from surefoot._demo.rotated import generate_harbours
from surefoot._demo.segmentation import generate_streets
from tests.cli.program import surefoot, train
from tests.data.trees import check_any
from tests.tasks import lidar, points, rotated

# The generator, the training command, and a folder to predict on.
TASKS = {
    "segmentation": (generate_streets, train, "images/val"),
    "rotated": (generate_harbours, rotated.train_small, "val/images"),
    "lidar": (lidar_data.generate_streets, lidar.train_small, "training/velodyne"),
    "points": (generate_yards, points.train_small, "clouds/val"),
}
# HTML, rich's markup, matplotlib's, and the one-character form of a terminal's escape code.
CLASS = "<script>[/red]$\\no{$\x9b31m"
FOLDER = os.fsdecode(b"mes donn\xc3\xa9es <script>[red]\x1b[31m caf\xe9")
LITTER = ("Thumbs.db", ".DS_Store", "._0000.png", "._0000.txt", "._000000.bin", "._0000.ply")


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def clean(task, tmp_path_factory):
    root = tmp_path_factory.mktemp(task) / "data"
    TASKS[task][0](root, train=2, val=1)
    return root


@pytest.fixture(scope="module")
def untidy(clean, tmp_path_factory):
    """The same data, with the class that `check` lists first renamed."""
    root, first = tmp_path_factory.mktemp("untidy") / FOLDER, check_any(clean).classes[0]
    shutil.copytree(clean, root)
    for path in list(root.rglob("*")):
        if path.is_dir():
            for name in LITTER:
                (path / name).write_bytes(b"\0\5\26\7")
            continue
        if path.suffix == ".txt":
            text = path.read_text().replace(first, CLASS).replace(" ", "\t").rstrip()
            path.write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
        path.rename(path.with_suffix(path.suffix.upper()))
    return root


def facts(root):
    """What the check counts, by class, whatever the classes are called and however they are ordered."""
    report = check_any(root)
    assert report.errors == ()
    return report.summary(), sorted(zip(*report.class_columns().values(), strict=True))


def test_an_untidy_copy_reads_as_the_clean_one(clean, untidy):
    assert CLASS in check_any(untidy).classes
    assert facts(untidy) == facts(clean)


def test_the_folder_may_be_one_level_too_high_or_too_low(clean):
    for folder in (clean.parent, *filter(os.path.isdir, clean.iterdir())):
        assert check_any(folder).root == clean, folder


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_the_dataset_is_not_written_to(task, untidy, tmp_path):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in (untidy, *untidy.rglob("*"))}

    _, train_small, inputs = TASKS[task]
    before, run, out = stamps(), tmp_path / FOLDER, tmp_path / f"{FOLDER} results"
    outcomes = [
        surefoot("check", untidy),
        train_small(untidy, run, steps=1),
        surefoot("predict", run, untidy / inputs, "--out", out, "--device", "cpu"),
    ]
    if task == "rotated":
        outcomes.append(surefoot("score", "dota", "--labels", untidy / "val", "--results", out))
    if task == "lidar":
        outcomes.append(surefoot("score", "kitti", "--labels", untidy, "--results", out))
    printed = "".join(outcome.succeeded().out + outcome.err for outcome in outcomes)
    assert all(char.isprintable() or char == "\n" for char in printed)
    assert "<script>[/red]" in printed and r"<script>[red]\x1b[31m" in printed
    page = Tags((run / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.names and "<script>[/red]" in page.text
    assert CLASS in json.loads((run / "run.json").read_text())["classes"]
    assert stamps() == before
