"""A generated street dataset that a small segmenter learns in a few hundred steps.

Scenes are laid out in metres (x to the right of the road's centre line, y up, z ahead) and painted from back
to front. People and trunks are stout, to survive logits at an eighth of the resolution. Walls, cars and
clothes share their hues, so colour alone does not give the class.
"""

import colorsys
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np

from surefoot._demo import numbered, save
from surefoot._files import write_text

_Colour = np.ndarray  # RGB, 0..255
_OVERSAMPLING = 3  # odd, so that each label is the one at its pixel's centre
_NEAR, _FAR = 1.0, 400.0
_PAVEMENT_WIDTH = 4.0


class _Class(IntEnum):
    ROAD = 0
    PAVEMENT = 1
    BUILDING = 2
    TREE = 3
    SKY = 4
    CAR = 5
    PERSON = 6


def generate_streets(
    folder: Path, *, train: int, val: int, size: tuple[int, int] = (128, 192), seed: int = 0
) -> None:
    """Write `images/` and `masks/` of `size` (height, width) for both splits, and `classes.txt`."""
    for split, number, rng in numbered(train, val, seed):
        for part, picture in zip(("images", "masks"), _Street(size, rng).render(), strict=True):
            save(folder / part / split / f"{number:04d}.png", picture)
    write_text(folder / "classes.txt", "".join(f"{kind.name.lower()}\n" for kind in _Class))


class _Canvas:
    """Paints shapes given in metres into an image and its mask, through a pinhole camera."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator, haze: _Colour) -> None:
        height, width = (side * _OVERSAMPLING for side in size)
        self.image = np.empty((height, width, 3), np.uint8)
        self.mask = np.full((height, width), _Class.SKY, np.uint8)
        self.focal = height * rng.uniform(0.95, 1.15)
        self.horizon = height * rng.uniform(0.46, 0.56)
        self.centre = width * rng.uniform(0.38, 0.62)
        self.camera_x, self.camera_y = rng.uniform(-1.0, 1.0), rng.uniform(1.9, 2.4)
        self.haze = haze

    def polygon(self, corners: Sequence[tuple[float, float, float]], colour: _Colour, kind: _Class) -> None:
        outline = np.array([self._project(*corner) for corner in corners], np.int32)
        cv2.fillConvexPoly(self.image, outline, self._hazed(colour, corners[0][2]))
        cv2.fillConvexPoly(self.mask, outline, (kind.value,))

    def front(self, x: Sequence[float], y: Sequence[float], z: float, colour: _Colour, kind: _Class) -> None:
        """A rectangle that faces the camera."""
        self.polygon([(x[0], y[0], z), (x[1], y[0], z), (x[1], y[1], z), (x[0], y[1], z)], colour, kind)

    def flank(self, x: float, y: Sequence[float], z: Sequence[float], colour: _Colour, kind: _Class) -> None:
        """An upright rectangle along the road."""
        self.polygon([(x, y[0], z[0]), (x, y[0], z[1]), (x, y[1], z[1]), (x, y[1], z[0])], colour, kind)

    def level(self, x: Sequence[float], y: float, z: Sequence[float], colour: _Colour, kind: _Class) -> None:
        """A horizontal rectangle."""
        self.polygon([(x[0], y, z[0]), (x[1], y, z[0]), (x[1], y, z[1]), (x[0], y, z[1])], colour, kind)

    def ellipse(
        self, x: float, y: float, z: float, radii: tuple[float, float], colour: _Colour, kind: _Class
    ) -> None:
        centre, axes = self._project(x, y, z), [round(radius * self.focal / z) for radius in radii]
        cv2.ellipse(self.image, centre, axes, 0, 0, 360, self._hazed(colour, z), cv2.FILLED)
        cv2.ellipse(self.mask, centre, axes, 0, 0, 360, (kind.value,), cv2.FILLED)

    def _project(self, x: float, y: float, z: float) -> tuple[int, int]:
        zoom = self.focal / z
        column, row = self.centre + (x - self.camera_x) * zoom, self.horizon + (self.camera_y - y) * zoom
        return round(column), round(row)

    def _hazed(self, colour: _Colour, z: float) -> list[float]:
        return (colour + (self.haze - colour) * min(0.5, z / 160)).tolist()


class _Street:
    """One random scene."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.dusk = rng.random() < 0.3
        if self.dusk:
            self.zenith = self._colour((0.6, 0.75), (0.35, 0.6), (0.5, 0.75))
            self.haze = self._colour((0.03, 0.11), (0.35, 0.6), (0.95, 1.0))
        else:
            self.zenith = self._colour((0.55, 0.62), (0.15, 0.7), (0.75, 0.95))
            self.haze = self._colour((0.5, 0.6), (0.03, 0.2), (0.9, 1.0))
        self.kerb = rng.uniform(3.0, 4.2)
        self.canvas = _Canvas(size, rng, self.haze)

    def render(self) -> tuple[np.ndarray, np.ndarray]:
        self._sky()
        self._skyline()
        self._ground()
        for side in (-1, 1):
            self._block(side)
        self._things()
        middle = _OVERSAMPLING // 2
        return self._photograph(), self.canvas.mask[middle::_OVERSAMPLING, middle::_OVERSAMPLING]

    def _colour(
        self, hue: tuple[float, float], saturation: tuple[float, float], value: tuple[float, float]
    ) -> _Colour:
        drawn = (self.rng.uniform(*bounds) for bounds in (hue, saturation, value))
        return 255 * np.array(colorsys.hsv_to_rgb(*drawn))

    def _paint(self) -> _Colour:
        return self._colour((0, 1), (0.25, 0.85), (0.45, 0.95))

    def _sky(self) -> None:
        canvas, rng = self.canvas, self.rng
        height, width = canvas.mask.shape
        descent = np.minimum(np.arange(height) / canvas.horizon, 1)[:, None, None]
        column = (self.zenith + (self.haze - self.zenith) * descent).astype(np.uint8)
        canvas.image = cv2.resize(column, (width, height), interpolation=cv2.INTER_NEAREST)
        for _ in range(rng.integers(1, 5)):
            x, y = rng.uniform(-50, 50), rng.uniform(25, 50)
            for dx, dy, radius in rng.uniform((-8, -1, 4), (8, 1.5, 8), (4, 3)):
                canvas.ellipse(x + dx, y + dy, 100, (radius, radius / 3), np.full(3, 250.0), _Class.SKY)

    def _skyline(self) -> None:
        for left in range(-96, 96, 8):
            colour = self._colour((0.55, 0.7), (0.1, 0.3), (0.35, 0.6))
            self.canvas.front((left, left + 8), (0, self.rng.uniform(7, 20)), 90, colour, _Class.BUILDING)

    def _ground(self) -> None:
        canvas, rng, kerb = self.canvas, self.rng, self.kerb
        slabs = self._colour((0.02, 0.14), (0.03, 0.3), (0.5, 0.78))
        asphalt = self._colour((0.55, 0.7), (0.0, 0.18), (0.26, 0.52))
        marking = self._colour((0.12, 0.15), (0.0, 0.6), (0.85, 0.95))
        canvas.level((-_FAR, _FAR), 0, (3, 90), slabs, _Class.PAVEMENT)
        for z in np.arange(3, 24, 2.0).tolist():
            canvas.level((-20, 20), 0, (z, z + 1), slabs * 0.93, _Class.PAVEMENT)
        canvas.level((-kerb - 0.25, kerb + 0.25), 0, (_NEAR, 90), slabs * 1.2, _Class.PAVEMENT)
        canvas.level((-kerb, kerb), 0, (_NEAR, 90), asphalt, _Class.ROAD)
        crossing = rng.uniform(5, 10) if rng.random() < 0.3 else -np.inf
        for z in np.arange(rng.uniform(2, 6), 50, 4).tolist():
            if not crossing - 2.5 < z < crossing + 3:
                canvas.level((-0.08, 0.08), 0, (z, z + 2), marking, _Class.ROAD)
        if crossing > 0:
            for x in np.linspace(0.3 - kerb, kerb - 0.8, 7).tolist():
                canvas.level((x, x + 0.5), 0, (crossing, crossing + 2.5), marking, _Class.ROAD)

    def _block(self, side: int) -> None:
        """A row of houses on the left (-1) or right (1), farthest first."""
        far = self.rng.uniform(45, 70)
        while far > 4:
            near = max(3.0, far - self.rng.uniform(6, 10) - far / 8)
            self._house(side, near, far)
            far = near

    def _house(self, side: int, near: float, far: float) -> None:
        canvas, rng, kind = self.canvas, self.rng, _Class.BUILDING
        x, floors = side * (self.kerb + _PAVEMENT_WIDTH), int(rng.integers(2, 5))
        top = 2.6 * floors + 0.6
        wall = self._colour((0, 0.14) if rng.random() < 0.65 else (0, 1), (0.1, 0.55), (0.55, 0.92))
        glass = self._colour((0.55, 0.65), (0.25, 0.5), (0.2, 0.45))
        lamp = np.array([255.0, 215, 130]) if self.dusk else glass * 1.7
        shade = 0.88 + 0.1 * side
        canvas.front((x, x + side * 14), (0, top), near, wall * 0.72, kind)
        canvas.flank(x, (0, top), (near, far), wall * shade, kind)
        canvas.flank(x, (top - 0.35, top), (near, far), wall * 0.55, kind)
        for floor in range(floors):
            y = (2.6 * floor + 0.9, 2.6 * floor + 2.3)
            for z in np.arange(near + 0.8, far - 1.5, 2.4).tolist():
                canvas.flank(x, y, (z, z + 1.3), lamp if rng.random() < 0.3 else glass, kind)
            if floor >= 2:  # lower down, the next house hides the gable
                for inset in (1.0, 3.4, 5.8, 8.2):
                    canvas.front((x + side * inset, x + side * (inset + 1.2)), y, near, glass, kind)

    def _things(self) -> None:
        rng, kerb = self.rng, self.kerb
        things = []
        for side in (-1, 1):
            for z in rng.uniform(9, 24, rng.integers(0, 3)):
                things.append((z, side * (kerb + rng.uniform(1.2, 2.4)), self._tree))
            for nearest, farthest, chance in ((6, 10, 0.6), (14, 19, 0.4)):
                if rng.random() < chance:
                    things.append((rng.uniform(nearest, farthest), side * rng.uniform(1.3, 1.9), self._car))
            if rng.random() < 0.75:
                things.append((rng.uniform(6, 9), side * (kerb + rng.uniform(0.3, 1.2)), self._person))
        if rng.random() < 0.35:
            things.append((rng.uniform(4.8, 5.8), rng.uniform(-kerb, kerb), self._person))
        for z, x, draw in sorted(things, key=lambda thing: -thing[0]):
            draw(x, z)

    def _tree(self, x: float, z: float) -> None:
        canvas, rng, kind = self.canvas, self.rng, _Class.TREE
        crown, radius = rng.uniform(3.8, 4.8), rng.uniform(1.3, 1.9)
        leaves = self._colour((0.2, 0.38) if rng.random() < 0.8 else (0.05, 0.14), (0.5, 0.8), (0.4, 0.65))
        bark = self._colour((0.05, 0.1), (0.4, 0.6), (0.25, 0.4))
        canvas.front((x - 0.24, x + 0.24), (0, crown), z, bark, kind)
        canvas.ellipse(x, crown, z, (radius, radius), leaves * 0.75, kind)
        for dx, dy, spread in rng.uniform((-0.75, -0.55, 0.28), (0.75, 0.75, 0.5), (14, 3)) * radius:
            lit = leaves * (1 + 0.3 * dy / radius + rng.uniform(-0.1, 0.1))
            canvas.ellipse(x + dx, crown + dy, z, (spread, spread * 0.85), lit, kind)

    def _car(self, x: float, z: float) -> None:
        canvas, kind = self.canvas, _Class.CAR
        body, tyre, glass = self._paint(), np.full(3, 25.0), self.zenith * 0.3 + 20
        waist, roof, end = 1.0, self.rng.uniform(1.55, 1.85), z + 3.4
        left, right = x - 1.0, x + 1.0
        inner = left if x > canvas.camera_x else right
        canvas.level((left - 0.05, right + 0.05), 0, (z - 0.15, end), np.full(3, 42.0), _Class.ROAD)
        for wheel_z in (end - 0.5, z):
            for wheel_x in (left + 0.05, right - 0.45):
                canvas.front((wheel_x, wheel_x + 0.4), (0, 0.4), wheel_z, tyre, kind)
        canvas.flank(inner, (0.28, waist), (z, end), body * 0.7, kind)
        canvas.level((left, right), waist, (z, end), body * 1.1, kind)
        eaves = x + (inner - x) * 0.75
        side_windows = [(inner, waist, z), (inner, waist, end - 0.7), (eaves, roof, z + 2), (eaves, roof, z)]
        canvas.polygon(side_windows, glass, kind)
        canvas.level((x - 0.75, x + 0.75), roof, (z, z + 2), body * 1.1, kind)
        for below, above, low, high, colour in (
            (1.0, 0.75, waist, roof, body),
            (0.82, 0.65, waist + 0.06, roof - 0.12, glass),
        ):
            corners = [(x - below, low, z), (x + below, low, z), (x + above, high, z), (x - above, high, z)]
            canvas.polygon(corners, colour, kind)
        canvas.front((left, right), (0.28, waist), z, body * 0.92, kind)
        canvas.front((left, right), (0.24, 0.44), z, body * 0.45, kind)
        canvas.front((x - 0.26, x + 0.26), (0.5, 0.65), z, np.full(3, 230.0), kind)
        lights = np.array([235.0, 40, 35] if x > 0 else [255.0, 245, 200])
        for light_x in (x - 0.72, x + 0.72):
            canvas.ellipse(light_x, 0.78, z, (0.2, 0.1), lights, kind)

    def _person(self, x: float, z: float) -> None:
        canvas, rng, kind = self.canvas, self.rng, _Class.PERSON
        coat, trousers = self._paint(), self._paint() * 0.45
        skin = self._colour((0.05, 0.09), (0.3, 0.6), (0.4, 0.98))
        hair = self._colour((0.04, 0.12), (0.3, 0.7), (0.1, 0.5))
        hips, shoulders = rng.uniform(0.85, 0.95), rng.uniform(1.55, 1.75)
        for side in (-1, 1):
            foot, lift = x + side * rng.uniform(0.03, 0.1), rng.uniform(0, 0.1)
            leg = [(x, hips, z), (x + side * 0.3, hips, z), (foot + side * 0.23, lift, z), (foot, lift, z)]
            canvas.polygon(leg, trousers, kind)
            canvas.ellipse(foot + side * 0.12, lift, z, (0.14, 0.07), hair * 0.5, kind)
            canvas.ellipse(x + side * 0.38, hips - 0.02, z, (0.08, 0.1), skin, kind)
            canvas.ellipse(x + side * 0.35, (hips + shoulders) / 2, z, (0.11, 0.38), coat * 0.8, kind)
        canvas.front((x - 0.31, x + 0.31), (hips, shoulders - 0.1), z, coat, kind)
        canvas.ellipse(x, shoulders - 0.12, z, (0.37, 0.16), coat, kind)
        canvas.ellipse(x, shoulders + 0.27, z, (0.22, 0.22), hair, kind)
        canvas.ellipse(x, shoulders + 0.18, z, (0.18, 0.18), skin, kind)

    def _photograph(self) -> np.ndarray:
        """Shrink to size, with uneven light, a colour cast and sensor noise."""
        rng, (height, width) = self.rng, self.size
        image = cv2.resize(self.canvas.image, (width, height), interpolation=cv2.INTER_AREA)
        cast = np.array([0.95, 0.82, 0.8] if self.dusk else [1.03, 1.02, 1.0]) * rng.uniform(0.95, 1.05, 3)
        patches = rng.uniform(0.8, 1.1) * rng.uniform(0.9, 1.1, (3, 4, 1)) * cast
        light = cv2.resize(patches.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
        noise = rng.standard_normal((height, width, 1), np.float32) * rng.uniform(1, 5)
        return (image * light + noise).clip(0, 255).astype(np.uint8)
