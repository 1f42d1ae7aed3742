"""`surefoot merge`."""

from collections import Counter

import pytest

from surefoot.data._rotated.results import read_results
from tests.cli.program import surefoot


def counts(folder):
    return {name: Counter(results.images) for name, results in read_results(folder).items()}


def test_merging_the_samples_tiles_gives_its_merged_counts(sample_data, tmp_path):
    detections = sample_data("dota/detections")
    assert "796 of 1,526" in surefoot("merge", detections / "tiles", "--out", tmp_path).succeeded().out
    assert counts(tmp_path) == counts(detections / "merged")


def test_boxes_return_to_their_place_under_both_kinds_of_name(tmp_path):
    lines = [
        "a__b__1__100___200 0.5 0 0 40 0 40 20 0 20",
        "a__b__0.5__40___100 0.9 10 0 30 0 30 10 10 10",
        "c__1024__824___0 0.7 0 0 40 0 40 20 0 20",
    ]
    (tmp_path / "Task1_ship.txt").write_text("\n".join(lines))
    (tmp_path / "Task1_plane.txt").write_text(lines[0])
    surefoot("merge", tmp_path, "--out", tmp_path / "whole").succeeded()
    merged = read_results(tmp_path / "whole")
    assert (merged["ship"].images, merged["ship"].scores.tolist()) == (["a__b", "c"], [0.9, 0.7])
    assert merged["ship"].polygons[:, 2].tolist() == [[140, 220], [864, 20]]
    assert merged["plane"].images == ["a__b"]


@pytest.mark.parametrize("name", ["P0001", "P0001__0__5___5"])
def test_mistakes_are_named_and_write_nothing(name, tmp_path):
    (tmp_path / "Task1_ship.txt").write_text(f"\n{name} 0.5 0 0 40 0 40 20 0 20\n")
    surefoot("merge", tmp_path, "--out", tmp_path / "whole").failed("Task1_ship.txt", "line 2", name)
    surefoot("merge", tmp_path, "--out", tmp_path).failed("would replace")
    surefoot("merge", tmp_path, "--out", tmp_path / "whole", "--iou", 2).failed("--iou")
    assert not (tmp_path / "whole").exists()
