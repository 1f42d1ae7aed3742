"""Point segmenters small enough to train in a test."""

from tests.cli.program import surefoot, training

SMALL = {"stem_width": 8, "widths": [8], "depths": [1], "decoder_widths": [8, 8], "voxel_size": 0.4}
ENCODER = {"backbone": "test_resnet", "view_widths": [4, 4], "crop": [32, 64], "image_budget": 1}


def small_training(data, out, *flags, model="deepviewagg", **settings):
    encoder = ENCODER if model == "deepviewagg" else {"crop": ...}
    return training(data, out, *flags, model=model, **{**SMALL, **encoder, **settings})


def train_small(*arguments, **settings):
    return surefoot(*small_training(*arguments, **settings))


def without_images(root, *names):
    for name in names:
        (root / f"cameras/{name}.txt").unlink()
    return root
