"""Boxes as SUSTechPOINTS and labelCloud write them."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from surefoot import InputError
from surefoot.data import open_dataset
from tests.data.lidar.trees import CAR, PLAIN_CAR, cloud, npy, plain_frame, problems, write

CENTRE, SIDES, YAW = [10, 2, -1], [4, 1.6, 1.5], -2.0


def xyz(values):
    return dict(zip("xyz", values, strict=True))


def psr(angles=(0, 0, YAW), name="Car"):
    own = {"position": xyz(CENTRE), "scale": xyz(SIDES), "rotation": xyz(angles)}
    return {"obj_id": "8", "obj_type": name, "psr": own}


def centroid(angles, name="Car"):
    sides = dict(zip(("length", "width", "height"), SIDES, strict=True))
    return {"name": name, "centroid": xyz(CENTRE), "dimensions": sides, "rotations": xyz(angles)}


def vertices(angles=(0, 0, YAW)):
    signs = np.array([(x, y, z) for z in (-1, 1) for x, y in ((-1, -1), (-1, 1), (1, 1), (1, -1))])
    corners = Rotation.from_euler("xyz", angles).apply(signs * SIDES / 2) + CENTRE
    return {"name": "Car", "vertices": corners.round(8).tolist()}


def setup(format="centroid_abs", version="1.1.1", classes=((0, "unassigned"), (7, "Car"))):
    listed = [{"name": name, "id": number, "color": "#9da2ab"} for number, name in classes]
    return json.dumps({"classes": listed, "format": format, "created_with": {"version": version}})


def labelled(root, content, name="a", clouds="pointclouds", labels="labels"):
    write(root / clouds / f"{name}.npy", npy(cloud(seed=len(root.name) + ord(name))))
    is_text = isinstance(content, str)
    write(
        root / labels / f"{name}.{'txt' if is_text else 'json'}", content if is_text else json.dumps(content)
    )
    return root


def boxes(root):
    return np.concatenate([frame.boxes for frame in open_dataset(root).split("train")])


@pytest.mark.parametrize(
    ("content", "classes"),
    [
        ([psr()], None),
        ({"frame": "a", "objs": [psr((0, 0, YAW + 2 * np.pi))]}, None),
        ({"objects": [centroid((0, 0, np.degrees(YAW) % 360))]}, None),
        ({"objects": [centroid((0, 0, YAW))]}, None),
        ({"objects": [centroid((0, 0, YAW))]}, setup("centroid_rel")),
        ({"objects": [vertices()]}, setup("vertices")),
        ("Car 0 0 0 0 0 0 0 1.5 1.6 4 10 2 -1 -2.0", None),
        ("Car 0 0 0 0 0 0 0 4 1.6 1.5 10 2 -1 -2.0", setup("kitti_untransformed", "1.0.1")),
    ],
)
def test_every_output_gives_the_same_box(tmp_path, content, classes):
    labelled(tmp_path, content)
    if classes:
        write(tmp_path / "labels/_classes.json", classes)
    np.testing.assert_allclose(boxes(tmp_path), [[*CENTRE, *SIDES, YAW]], atol=1e-5)
    assert (open_dataset(tmp_path).classes, problems(tmp_path, "warning")) == (("Car",), [])


@pytest.mark.parametrize(
    ("angles", "format", "degrees", "warning"),
    [
        ([3], "centroid_abs", [3], None),
        ([3], "centroid_rel", [np.degrees(3)], None),
        ([3], None, [np.degrees(3)], "could all be a few degrees"),
        ([3, 90], None, [3, 90], None),
        ([-3, -90], None, [-3, -90], None),
        ([3, 90], "centroid_rel", [3, 90], "read in degrees, as their values show"),
        ([-1, 90], "centroid_abs", [np.degrees(-1), 90], "degrees in b.json, but in radians in a.json"),
    ],
)
def test_the_unit_of_labelclouds_angles(tmp_path, angles, format, degrees, warning):
    for name, angle in zip("ab", angles, strict=False):
        labelled(tmp_path, {"objects": [centroid((0, 0, angle))]}, name)
    if format:
        write(tmp_path / "labels/_classes.json", setup(format))
    np.testing.assert_allclose(np.degrees(boxes(tmp_path)[:, 6]), degrees, atol=1e-4)
    assert [warning in text for text in problems(tmp_path, "warning")] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("record", "order"),
    [(psr, "XYZ"), (vertices, "xyz"), (centroid, "xyz")],
    ids=["psr", "vertices", "centroid"],
)
def test_pitch_and_roll_are_dropped_with_a_word(tmp_path, record, order):
    angles = 0.2, -0.1, YAW
    axes = Rotation.from_euler(order, angles).as_matrix()
    labelled(tmp_path, {"objects": [record(angles)]})
    np.testing.assert_allclose(boxes(tmp_path), [[*CENTRE, *SIDES, np.arctan2(*axes[1::-1, 0])]], atol=1e-5)
    (warning,) = problems(tmp_path, "warning")
    assert "1 of 1 boxes have a pitch or roll, which is dropped; the greatest is 12.8 degrees" in warning


def test_a_box_on_its_side_keeps_its_place(tmp_path):
    labelled(tmp_path, {"objects": [centroid((90, 0, 30))]})
    np.testing.assert_allclose(boxes(tmp_path), [[*CENTRE, 4, 1.5, 1.6, np.pi / 6]], atol=1e-5)
    assert problems(tmp_path, "warning") == []


def test_scenes_make_one_dataset_and_may_be_partly_labelled(tmp_path):
    labelled(tmp_path / "day", [psr()], clouds="lidar", labels="label")
    labelled(tmp_path / "night", [], clouds="pcd", labels="label")
    write(tmp_path / "night/pcd/b.npy", npy(cloud()))
    frames = open_dataset(tmp_path).split("train")
    assert [(frame.name, len(frame.boxes)) for frame in frames] == [("day/a", 1), ("night/a", 0)]
    assert problems(tmp_path, "warning") == ["pcd: scans with no label file are left out: b.npy"]
    assert len(open_dataset(tmp_path / "day").split("train")) == 1


def test_labelclouds_classes_come_first_in_the_order_of_their_ids(tmp_path):
    labelled(tmp_path, {"objects": [centroid((0, 0, 0), name) for name in ("bin", "cart", "pallet")]})
    write(tmp_path / "labels/_classes.json", setup(classes=[(9, "cart"), (4, "pallet")]))
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.split("train")[0].labels.tolist()) == (
        ("pallet", "cart", "bin"),
        [2, 1, 0],
    )


def test_a_class_list_has_its_own_numbers(tmp_path):
    plain_frame(tmp_path, labels="\n".join(PLAIN_CAR.replace("Car", name) for name in ("40", "1", "van")))
    write(tmp_path / "classes.txt", "1 car\n10 van\n40 bus\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.split("train")[0].labels.tolist()) == (("car", "van", "bus"), [2, 0, 1])
    plain_frame(tmp_path, labels=PLAIN_CAR.replace("Car", "2"))
    with pytest.raises(
        InputError, match=r"the class '2' is not in classes.txt\s+It lists: 1 car, 10 van, 40 bus"
    ):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ([psr(), psr(name=None)], "object 2: its 'obj_type' is None"),
        ([psr((0, 0, 90))], "object 1: its rotation is 90, as if in degrees"),
        ([psr((0, 0, float("nan")))], "object 1: rotation.z is nan"),
        ([psr(), {"points": []}], "object 2: has no 'psr', 'centroid' or 'vertices', but points"),
        (
            {"objects": [centroid((0, 0, 0)) | {"dimensions": xyz(SIDES)}]},
            "no 'dimensions' with length, width",
        ),
        ({"objects": [vertices() | {"vertices": np.eye(8, 3).tolist()}]}, "not the corners of a box"),
        ({"figures": []}, r"has JSON labels(?s:.*)x y z dx dy dz yaw class"),
        (CAR, "like a KITTI label"),
    ],
)
def test_other_labels_are_refused_with_what_is_needed(tmp_path, content, problem):
    with pytest.raises(InputError, match=problem):
        open_dataset(labelled(tmp_path, content))
