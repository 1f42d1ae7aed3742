"""Every parser that we wrote, against damaged copies of a file that it reads.

A new parser gets a row here. Set SUREFOOT_DAMAGE=50 to try fifty times as many copies.
"""

import io
import json
import os
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save, save_file

from surefoot._engine.config_file import read_config
from surefoot._engine.overrides import override, parse_assignments
from surefoot._guard.replay import replay_call
from surefoot._stored import load_json, load_tensors
from surefoot.compat._weights.config_text import parse_config
from surefoot.data import read_image, read_points
from surefoot.data._classes import read_classes
from surefoot.data._io.clouds import read_point_labels
from surefoot.data._io.georeference import read_auxiliary, read_projection, read_world_file
from surefoot.data._io.images import image_size, read_mask, verify_image
from surefoot.data._io.ply_pcd import decompress
from surefoot.data._lidar.box_json import levelled, read_cuboids, read_setup
from surefoot.data._lidar.box_text import read_boxes
from surefoot.data._lidar.geometry import read_calibration
from surefoot.data._lidar.kitti_files import read_objects
from surefoot.data._points.rooms import ROOM_COLUMNS, Room
from surefoot.data._report import Findings
from surefoot.data._rotated.results import read_results
from surefoot.data._segmentation.class_list import read_class_list
from surefoot.data._segmentation.dataset import read_mask_file
from surefoot.errors import InputError
from tests.damage import check_parser
from tests.data import trees
from tests.data.clouds.files import SAMPLES as MORE_CLOUDS
from tests.data.lidar import test_tools as tools
from tests.data.lidar import trees as lidar
from tests.data.lidar.test_clouds import FORMS as CLOUDS
from tests.data.lidar.test_clouds import POINTS
from tests.data.points.test_text_files import READERS as POINT_FILES
from tests.data.rasters import noise, write_tiff
from tests.data.rotated import trees as rotated
from tests.data.trees import check_any
from tests.engine.test_overrides import Settings
from tests.guard.test_replay import saved

pytestmark = pytest.mark.filterwarnings("ignore:.*is not UTF-8")

TIMES = int(os.environ.get("SUREFOOT_DAMAGE", 1))
SETTINGS = "lr: 1e-3\ncrop: [512, 1024]\nname: &a café\nweights: *a\nscale:\n  - 0.5\n  - 2\namp: no\n"
DEGREES = 'GEOGCS["a",DATUM["b",SPHEROID["c",6378137,298.26]],PRIMEM["d",0],UNIT["Degree",0.01745329252]]'
RUN = {"format": "surefoot-run", "version": 1, "task": "segmentation", "model": "fast_scnn", "options": {}}
RUN |= {"classes": ["sky", "road"], "settings": {"lr": 0.1}, "samples": 4}


def finite(*arrays):
    assert all(np.isfinite(array).all() for array in arrays)


def cloud(path):
    points = read_points(path)
    assert (points.shape[1:], points.dtype.kind) == ((4,), "f")


def cuboids(path):
    finite(levelled({path: read_cuboids(path)}, None, path.parent, Findings())[path].boxes)


def room(path):
    cloud = Room("a", path, columns=ROOM_COLUMNS, objects={path: 2}).cloud()
    assert cloud.points.shape == (len(cloud.labels), 3)


def calibration(path):
    camera = read_calibration(path)
    finite(camera.projection, np.linalg.inv(camera.from_lidar))


def image(path):
    """Most damage to a header makes it larger, so sizes are read first, as a check does."""
    if np.prod(image_size(path)) < 10**6:
        assert read_image(path).shape == (*verify_image(path).size, 3)


def bands(path):
    if np.prod(image_size(path)) < 10**5:
        facts = verify_image(path, [])
        assert read_image(path, bands="all").shape == (*facts.size, facts.bands)


def mask(path):
    if np.prod(image_size(path)) < 10**6:
        assert read_mask(path).values.ndim == 2


def settings(values, source):
    result = override(Settings(), values, source)
    assert override(Settings(), json.loads(json.dumps(asdict(result), allow_nan=False))) == result


def described(header):
    assert isinstance(header["settings"] | header["options"], dict)
    assert all(isinstance(name, str) for name in [header["task"], header["model"], *header["classes"]])


def picture(format, mode="RGB", **options):
    content, pixels = io.BytesIO(), np.random.default_rng(0).integers(0, 4, (8, 8), np.uint8)
    Image.fromarray(pixels).convert(mode).save(content, format, **options)
    return content.getvalue()


def raster(bands, dtype, **options):
    with TemporaryDirectory() as folder:
        return write_tiff(Path(folder, "a.tif"), noise(bands, dtype, (8, 8)), **options).read_bytes()


# The file's name, a sound content, and what reads it.
FILES = {
    "kitti_labels.txt": (f"{lidar.CAR}\n{lidar.DONT_CARE}\n", lambda path: finite(read_objects(path).values)),
    "kitti_results.txt": (f"{lidar.CAR} 0.5\n", lambda path: finite(read_objects(path).values)),
    "boxes.txt": (f"{lidar.PLAIN_CAR}\n" * 2, lambda path: finite(read_boxes(path).boxes)),
    "untransformed.txt": (
        "Car 0 0 0 0 0 0 0 1.5 1.6 4 10 2 -1 0.5",
        lambda path: finite(read_boxes(path).boxes),
    ),
    "sustech.json": (json.dumps([tools.psr()]), cuboids),
    "labelcloud.json": (json.dumps({"objects": [tools.centroid((0, 1, 90)), tools.vertices()]}), cuboids),
    "_classes.json": (tools.setup(), read_setup),
    "calib.txt": (lidar.CALIBRATION, calibration),
    "Task1_ship.txt": (
        "a 0.5 10 10 40 10 40 20 10 20",
        lambda path: finite(*read_results(path.parent)["ship"][3:]),
    ),
    "numbered.txt": ("id,name\n0,ship\n1,small car\n2,bus", read_classes),
    "labelmap.txt": ("# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:9,8,7::\n", read_class_list),
    "class_names.txt": ("_background_\ncar", read_class_list),
    "_classes.csv": ("Pixel Value, Class\n0, background\n1, car", read_class_list),
    "label_colors.txt": ("0 0 0 background\n9 8 7 car", read_class_list),
    "mask.npy": (lidar.npy(np.eye(3, dtype=np.int32)), read_mask_file),
    "names.txt": ("ship 0\nsmall car 1\n", read_classes),
    **{f"points_{kind}.txt": (text, read) for kind, (read, text, _) in POINT_FILES.items()},
    **{name: (write(POINTS[:24]), cloud) for name, write in CLOUDS.items()},
    **{name: (write(), cloud) for name, write in MORE_CLOUDS.items()},
    "wall_1.txt": ("1.5 2 3 4 5 6\n1.5 2 3 185\x00187 9\n1.\x160 2 3 4 5 6\n", room),
    "labels.npy": (lidar.npy(np.arange(9)), read_point_labels),
    "scan.label": (np.arange(48, 57, dtype="<u4").tobytes(), read_point_labels),
    "image.jpg": (picture("JPEG", exif=trees.exif(6)), image),
    "image.png": (picture("PNG", exif=trees.exif(6)), image),
    "image.tif": (picture("TIFF"), image),
    "bands.tif": (raster(5, "u2", compress="deflate", nodata=7, interleave="band"), bands),
    "alpha.tif": (raster(4, "u1", bigtiff="yes", tiled=True, blockxsize=16, blockysize=16), bands),
    "pages.tif": (picture("TIFF", "F", save_all=True, append_images=[Image.new("F", (8, 8))]), bands),
    "deep.png": (picture("PNG", "I;16"), bands),
    "mask.tif": (raster(1, "u2", compress="lzw"), mask),
    "mask.png": (picture("PNG", "P"), mask),
    "mask.pgm": (b"P2 3 1 19\n0 3 19\n", mask),
    "image.tfw": ("0.5\n0\n0\n-0.5\n440720.25\n3751320.25\n", lambda path: finite(read_world_file(path))),
    "image.prj": (DEGREES, lambda path: read_projection(path).to_wkt()),
    "image.png.aux.xml": (
        f"<PAMDataset><SRS>{DEGREES}</SRS><GeoTransform>7, 0.5, 0, 50, 0, -0.5</GeoTransform></PAMDataset>",
        lambda path: finite(read_auxiliary(path).get("transform", 0)),
    ),
    "points.png.aux.xml": (
        '<a><GCPList Projection="EPSG:4326"><GCP Pixel="1" Line="2" X="7.5" Y="50"/></GCPList></a>',
        lambda path: finite([(one.row, one.x) for one in read_auxiliary(path).get("gcps", [])]),
    ),
    "settings.yaml": (SETTINGS, lambda path: settings(read_config(path), str(path))),
    "run.json": (json.dumps(RUN), lambda path: described(load_json(path, "run"))),
    "model.safetensors": (
        save({"a": torch.ones(2)}, {"surefoot": json.dumps(RUN | {"format": "surefoot-model"})}),
        lambda path: described(load_tensors(path, "model").header),
    ),
}


def written(path, content):
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is overwritten
    return rotated.write(path, content)


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_or_named(tmp_path, name):
    (clean, read), path = FILES[name], tmp_path / name
    refusals = check_parser(lambda content: read(written(path, content)), as_bytes(clean), 150 * TIMES)
    assert {error.source for error in refusals if "runs backwards" not in error.problem} == {str(path)}


# These are parsed against the rest of a dataset: its format, the file, and a sound content.
PARTS = [
    ("folder", "classes.txt", "name,r,g,b\n0 sky 70 130 180\n1 road #804080\n255 void"),
    ("folder", "val.txt", "images/a.png masks/a.png\n"),
    ("dota", "labelTxt/a.txt", f"gsd:null\n{rotated.SHIP}"),
    ("dota", "val.txt", "images/a.png\n"),
    ("yolo", "labels/a.txt", rotated.SHIP_IN_YOLO),
    ("yolo", "data.yaml", "train: images\nnc: 1\nnames:\n  0: ship"),
    ("yolo", "labels/b.txt", f"{rotated.SHIP_IN_YOLO} 0.1 0.3\n0 0.5 0.5 0.2 0.2"),
    ("coco", "all.json", rotated.coco(file_name="images/a.png")),
    ("coco", "shapes.json", rotated.coco(*rotated.COCO_SHAPES, file_name="images/a.png")),
    ("labelme", "images/a.json", rotated.labelme(*rotated.LABELME_SHAPES)),
    ("voc", "images/a.xml", rotated.voc(*rotated.VOC_BOXES.values())),
]


@pytest.mark.parametrize(("format", "name", "clean"), PARTS, ids=[" ".join(part[:2]) for part in PARTS])
def test_a_dataset_is_reported_on_or_refused(tmp_path, format, name, clean):
    for stem in "ab":
        rotated.labelled(rotated.labelled(tmp_path, name=stem), rotated.SHIP_IN_YOLO, stem, labels="labels")
        trees.save(tmp_path / f"masks/{stem}.png", np.eye(*rotated.SIZE, dtype=np.uint8))

    def check(content):
        written(tmp_path / name, content)
        report = check_any(tmp_path, format)
        json.dumps(report.to_json(), allow_nan=False)
        report.raise_for_errors()

    refusals = check_parser(check, clean.encode(), 60 * TIMES)
    assert all(error.source.startswith(str(tmp_path)) for error in refusals)


def test_key_and_value_words():
    clean = b"lr=1e-3 steps=10_000 crop=[512, 1024] scale=0.5;2 amp=no schedule=poly class_weights=1x2.5"
    check_parser(
        lambda line: settings(parse_assignments(os.fsdecode(line).split(" ")), None), clean, 300 * TIMES
    )


def test_lzf():
    def unpack(packed):
        if (content := decompress(packed, 1200)) is None:
            raise InputError("refused")
        assert len(content) == 1200

    clean = bytes.fromhex("040000c03f00e0ff03e17c070100c0e0ff03e17d07014040e0ff03e17907014040")
    check_parser(unpack, clean, 300 * TIMES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_the_config_in_an_openmmlab_checkpoint():
    def parse(content):
        if (config := parse_config(content.decode("latin-1"))) is None:
            raise InputError("refused")
        assert isinstance(config, dict)

    check_parser(parse, b"a = [1, -2.5]\nmodel = dict(type='X', b=a, c={'d': (1, None)})\n", 150 * TIMES)


def test_the_header_of_a_replay_file(tmp_path):
    path = saved(lambda: torch.ones(3, 4).gather(1, torch.tensor([[0], [7]])), tmp_path)
    _, header, tensors = load_tensors(path, "replay")
    header["report"] = {key: header["report"][key] for key in ("op", "position")} | {"message": ""}

    def replay(content):
        save_file(tensors, path, {"surefoot": content.decode("latin-1")})
        replay_call(load_tensors(path, "replay"), torch.device("cpu"))

    refusals = check_parser(replay, json.dumps(header).encode(), 150 * TIMES)
    assert {error.source for error in refusals} == {str(path)}
