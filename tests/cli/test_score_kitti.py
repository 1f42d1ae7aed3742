import json
import shutil

import pytest

from tests.cli.program import surefoot
from tests.data.rotated.trees import write

CAR = "Car 0.00 0 -1.5 600 170 700 230 1.5 1.6 3.9 2.5 1.7 20.5 -1.4"
FRAMES = 42


@pytest.fixture
def root(tmp_path):
    for number in range(FRAMES):
        write(tmp_path / f"training/label_2/{number:06d}.txt", f"{CAR}\n")
        write(tmp_path / f"results/data/{number:06d}.txt", f"{CAR} 0.{number + 10}\n")
    return tmp_path


def run(root, *flags, labels="training/label_2", results="results/data"):
    return surefoot("score", "kitti", "--labels", root / labels, "--results", root / results, *flags)


def moderate(outcome):
    return {name: own["3d"]["r40"][1] for name, own in json.loads(outcome.succeeded().out).items()}


def test_json_is_nested_by_class_measure_and_sampling(root, device):
    outcome = run(root, "--json", "--device", device).succeeded()
    perfect = {"r40": [100] * 3, "r11": [100] * 3}
    assert json.loads(outcome.out) == {"Car": dict.fromkeys(["3d", "bev", "2d", "aos"], perfect)}
    assert outcome.err == ""


def test_the_table_fits_80_columns(root, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [line.split() for line in run(root, "--classes", "pedestrian, CAR").succeeded().out.splitlines()]
    assert ["Pedestrian", "AOS", *["0.00"] * 6] in rows
    assert ["mAP", "3D", "moderate", "50.00"] in rows


def test_folders_may_be_given_from_above_and_hold_litter(root):
    for name in ("results/stats_car_detection.txt", "results/data/._000001.txt", "notes.txt"):
        write(root / name, "1.0 1.0")
    assert moderate(run(root, "--json", labels=".", results="results")) == {"Car": 100}


def test_files_as_windows_and_spreadsheets_save_them(root):
    for path in root.glob("results/data/*"):
        text = path.read_text().replace(" ", "\t").replace(".", ",").replace("\n", "\r\n").lower()
        path.unlink()
        path.with_suffix(".TXT").write_bytes(text.encode("utf-8-sig"))
    assert moderate(run(root, "--json")) == {"Car": 100}


def test_frames_without_results_are_left_out_unless_they_are_listed(root):
    (root / "results/data/000000.txt").unlink()
    outcome = run(root, "--json")
    assert moderate(outcome) == {"Car": 100}
    assert "only 41 of the 42" in outcome.err
    for number in range(1, 21):
        (root / f"results/data/{number:06d}.txt").unlink()
    write(root / "val.txt", "".join(f"{number:06d}\n" for number in range(FRAMES)))
    outcome = run(root, "--json", "--frames", root / "val.txt")
    assert moderate(outcome) == {"Car": 50}
    assert "000000, 000001, 000002 and 18 more" in outcome.err


def test_other_classes_are_scored_when_asked_for(root):
    for path in root.rglob("*.txt"):
        name = "Fork_lift" if "label_2" in path.parts else "fork-lift"
        path.write_text(path.read_text() + path.read_text().replace("Car", name))
    assert "use --classes" in run(root).succeeded().err
    assert moderate(run(root, "--json", "--classes", "fork lift")) == {"Fork_lift": 100}
    run(root, "--classes", "Cars").failed("Did you mean 'Car'?")


def test_what_may_be_a_slip_is_warned_of(root):
    assert "swapped" in run(root, labels="results/data", results="training").succeeded().err
    assert "are given 1" in run(root, results="training").succeeded().err
    for path in root.glob("results/data/*"):
        path.write_text("")
    outcome = run(root, "--json")
    assert moderate(outcome) == {"Car": 0}
    assert "no detections" in outcome.err


def test_mistakes_are_named(root):
    write(root / "val.txt", "000001\n000999\n")
    run(root, "--frames", root / "val.txt").failed("val.txt", "line 2", "000999")
    write(root / "results/data/000007.txt", f"{CAR} 0.5\n{CAR} nan\n")
    run(root).failed("000007.txt", "line 2")
    write(root / "results/data/000999.txt", "")
    run(root).failed("000999.txt", "has no label file")
    run(root, results="missing").failed("missing")
    shutil.rmtree(root / "results/data")
    run(root, results="results").failed("holds no result files")
