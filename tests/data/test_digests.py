"""What a run keeps of its dataset, to know it again: names, digests of labels, and the held-out samples."""

import shutil

import numpy as np
import pytest

from surefoot.data import open_dataset
from surefoot.data._listing import keep_earlier_splits
from surefoot.data._registry import checked, read_dataset
from tests.data.tasks import TASKS, add_sample


def names(dataset):
    return {split: {name for name, _ in part} for split, part in dataset._label_digests.items()}


@pytest.mark.parametrize("task", TASKS)
def test_a_label_digest_follows_the_labels_and_not_the_path(task, tmp_path):
    for number in range(2):
        add_sample(task, tmp_path / "here", number)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    first, cached, moved = (
        open_dataset(tmp_path / name)._label_digests for name in ("here", "here", "there")
    )
    assert first == cached == moved
    assert [name for name, _ in first["train"]] == ["0", "1"]

    add_sample(task, tmp_path / "there", 0, content=9)
    add_sample(task, tmp_path / "there", 1, shifted=True)
    changed = open_dataset(tmp_path / "there")._label_digests
    assert np.equal(first["train"], changed["train"]).all(1).tolist() == [True, False]


@pytest.mark.parametrize("task", TASKS)
def test_growing_a_dataset_can_leave_earlier_samples_in_their_splits(task, tmp_path):
    earlier, moved = {"train": set(), "val": set()}, set()
    for count in (9, 10, 19, 20):
        for number in range(sum(map(len, earlier.values())), count):
            add_sample(task, tmp_path, number)
        listed = read_dataset(tmp_path, None, None)
        moved |= earlier["train"] & names(checked(listed)).get("val", set())
        now = names(checked(keep_earlier_splits(listed, earlier)))
        assert all(part <= now.get(split, set()) for split, part in earlier.items())
        assert sum(map(len, now.values())) == count
        earlier = now
    assert moved
