"""Small labelled clouds, and files of them as other programs write them."""

import laspy
import numpy as np

from surefoot.data._io.ply_pcd import write_ply

MAP = np.array([500_000.0, 5_400_000.0, 300.0])


def yard(seed=0, points=400, side=10.0):
    """Three quarters ground, labelled 0, and a wall, labelled 1."""
    rng, labels = np.random.default_rng(seed), np.repeat([0, 1], [points * 3 // 4, points // 4])
    xyz = rng.uniform(0, (side, side, 3), (points, 3)).round(3)
    xyz[labels == 0, 2], xyz[labels == 1, 1] = 0, side / 2
    return xyz, labels


def colours(labels):
    return np.uint8([[20, 180, 40], [200, 30, 100]])[labels]


def normals(labels):
    return np.float32([[0, 0, 1], [0, 1, 0]])[labels]


def at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def ply(path, xyz, **others):
    write_ply(at(path), dict(zip("xyz", xyz.T, strict=True)) | others)


def las(path, xyz, codes, wkt=None, **others):
    header = laspy.LasHeader(point_format=7)
    header.offsets, header.scales = xyz.min(0), [0.001] * 3
    header.vlrs.extend([laspy.vlrs.known.WktCoordinateSystemVlr(wkt)] if wkt else [])
    data = laspy.LasData(header)
    data.xyz, data.classification = xyz, codes
    for name, values in others.items():
        if name not in header.point_format.dimension_names:
            data.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
        data[name] = values
    data.write(at(path))


def folder(root, write, classes="ground\nwall\n", suffix="ply", **options):
    """`write` gets the path, the points and the labels of two training clouds and one for val."""
    for seed, name in enumerate(("train/a", "train/b", "val/c")):
        write(at(root / f"clouds/{name}.{suffix}"), *yard(seed, **options))
    if classes:
        (root / "classes.txt").write_text(classes)
    return root


def room(folder, seed, names=("floor_1", "wall_12")):
    xyz, labels = yard(seed)
    rows, form = np.hstack([xyz, colours(labels)]), "%.3f %.3f %.3f %d %d %d"
    np.savetxt(at(folder / f"{folder.name}.txt"), rows[::-1], form)
    for label, name in enumerate(names):
        np.savetxt(at(folder / f"Annotations/{name}.txt"), rows[labels == label], form)


def arrays(folder, seed, **labelled):
    """Each of `labelled` is a file's name, with the values of ground and wall."""
    xyz, labels = yard(seed)
    own = {"coord": xyz.astype("f4"), "color": colours(labels), "normal": normals(labels)}
    own |= {"strength": xyz[:, :1] / 10, "instance": labels}
    for name, values in (own | {name: np.int16(two)[labels] for name, two in labelled.items()}).items():
        np.save(at(folder / f"{name}.npy"), values)
