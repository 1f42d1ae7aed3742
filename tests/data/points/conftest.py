from tests.data.points.fixtures import copy_of, disk, sequences, windows, yards  # noqa: F401
