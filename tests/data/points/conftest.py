from tests.data.points.fixtures import copy_of, sequences, windows, yards  # noqa: F401
