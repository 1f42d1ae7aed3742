import errno
import pickle

import numpy as np
import pytest

from surefoot.data.segmentation import decoded
from surefoot.data.segmentation.dataset import SegmentationDataset
from surefoot.data.segmentation.formats import open_dataset
from tests.data.trees import flat, save, stripes


def open_cache(root, **options):
    dataset = open_dataset(root)
    return decoded.DecodedCache(dataset, root / "decoded", **{"reserve_bytes": 0, **options}), dataset.split(
        "train"
    )[0]


def stored_files(cache):
    return [path for path in cache.folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("count", [3, 300])
def test_second_load_is_the_same_without_decoding(tmp_path, monkeypatch, count):
    cache, sample = open_cache(flat(tmp_path, stripes(range(count), np.uint16)))
    expected = cache.load(sample)
    monkeypatch.delattr(SegmentationDataset, "load")
    for array in cache.load(sample):
        array[:] = 0  # must not reach the file
    for array, original in zip(pickle.loads(pickle.dumps(cache)).load(sample), expected, strict=True):
        np.testing.assert_array_equal(array, original, strict=True)


def test_changed_mask_or_label_map_replaces_the_copy(tmp_path):
    cache, sample = open_cache(flat(tmp_path, [0, 1, 1], classes="0 a\n1 b"))
    cache.load(sample)
    save(sample.mask, stripes([1, 0, 255]))
    assert cache.load(sample)[1][0].tolist() == [1, 0, 255]
    cache, sample = open_cache(flat(tmp_path, classes="1 a\n0 b"))
    assert cache.load(sample)[1][0].tolist() == [0, 1, 255]
    assert len(stored_files(cache)) == 1


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_truncated_copy_is_made_again(tmp_path, kept):
    cache, sample = open_cache(flat(tmp_path, [0, 1]))
    image, _ = cache.load(sample)
    (path,) = stored_files(cache)
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    np.testing.assert_array_equal(cache.load(sample)[0], image)
    assert path.read_bytes() == whole


def test_nearly_full_disk_is_left_alone(tmp_path):
    cache, sample = open_cache(flat(tmp_path, [0, 1]), reserve_bytes=2**62)
    assert (cache.load(sample)[1][0].tolist(), stored_files(cache)) == ([0, 1], [])


def test_disk_that_fills_during_a_write_is_harmless(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache, sample = open_cache(flat(tmp_path, [0, 1]))
    monkeypatch.setattr("pathlib.Path.replace", fail)
    assert (cache.load(sample)[1][0].tolist(), stored_files(cache)) == ([0, 1], [])
