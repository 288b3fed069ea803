"""Synthetic aerial scenes with labels, for the demo and for tests. No real imagery is involved."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw
from rasterio.transform import Affine

from fsodkit.synthetic.objects import OBJECT_TYPES, Points, create_disc, create_rectangle, sample_colour

CLASSES = tuple(OBJECT_TYPES)
RARE_CLASSES = ("plane", "court")

_CRS, _ORIGIN_M, _RESOLUTION_M = "EPSG:32631", (500_000, 4_650_000), 0.5
_FINE = 2  # drawn at twice the size, then reduced, for smooth edges
_OBJECTS_PER_PX = 10 / 512**2
_CROPS = ((112, 138, 82), (134, 152, 92), (168, 164, 112), (150, 130, 100), (96, 124, 80), (182, 170, 126))


def write_synthetic_dataset(directory: str | Path, *, scenes: int, size: int, seed: int) -> None:
    """Writes `images/scene_000.tif`... (square,
    UTM, 0.5 m a pixel) and `labels.json` (COCO) in `directory`."""
    directory = Path(directory)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for index in range(scenes):
        rgb, objects = _draw_scene(np.random.default_rng([seed, index]), size)
        name = f"scene_{index:03d}.tif"
        east, south = np.multiply(divmod(index, 8), 2 * size * _RESOLUTION_M)
        transform = Affine(_RESOLUTION_M, 0, _ORIGIN_M[0] + east, 0, -_RESOLUTION_M, _ORIGIN_M[1] - south)
        profile = {"dtype": "uint8", "compress": "deflate", "zlevel": 1, "predictor": 2}
        with rasterio.open(
            directory / "images" / name, "w", "GTiff", size, size, 3, _CRS, transform, **profile
        ) as file:
            file.write(rgb.transpose(2, 0, 1))
        images.append({"id": index + 1, "file_name": name, "width": size, "height": size})
        for kind, polygon in objects:
            low, high = polygon.min(axis=0), polygon.max(axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": CLASSES.index(kind) + 1,
                    "bbox": [*low, *(high - low).round(2)],
                    "area": round(shapely.Polygon(polygon).area, 2),
                    "segmentation": [polygon.ravel().tolist()],
                    "iscrowd": 0,
                }
            )
    coco = {
        "info": {"description": "Synthetic scenes drawn by fsodkit"},
        "images": images,
        "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES, 1)],
        "annotations": annotations,
    }
    (directory / "labels.json").write_text(json.dumps(coco), encoding="utf-8")


class _Canvas:
    def __init__(self, rng: Generator, size: int) -> None:
        self.rng, self.size = rng, size
        self.image = Image.new("RGB", (size * _FINE, size * _FINE))
        self._draw = ImageDraw.Draw(self.image, "RGBA")

    def fill(self, points: Points, colour: ArrayLike, opacity: int = 255) -> None:
        rgba = (*np.clip(colour, 0, 255).astype(int).tolist(), opacity)
        self._draw.polygon((points * _FINE).ravel().tolist(), rgba)

    def fill_shape(self, shape: shapely.Geometry, colour: ArrayLike, opacity: int = 255) -> None:
        for part in shapely.get_parts(shape):
            self.fill(shapely.get_coordinates(part.exterior), colour, opacity)

    def shadow(self, points: Points, length_px: float) -> None:
        self.fill(points + length_px, (10, 15, 25), 95)


def _turned(points: Points, angle: float, centre: ArrayLike) -> Points:
    cos, sin = np.cos(angle), np.sin(angle)
    return points @ np.array([(cos, sin), (-sin, cos)]) + centre


def _draw_scene(rng: Generator, size: int) -> tuple[NDArray[np.uint8], list[tuple[str, Points]]]:
    canvas = _Canvas(rng, size)
    _draw_fields(canvas)
    roads = _draw_roads(canvas)
    water = _draw_water(canvas)
    land = shapely.box(0, 0, size, size) - water.buffer(8) - roads
    objects = _draw_objects(canvas, land, water & shapely.box(0, 0, size, size))
    _draw_trees(canvas, land - shapely.union_all([shapely.Polygon(o).envelope for _, o in objects]))
    light = Image.fromarray(rng.normal(1, 0.035, (size // 40 + 2,) * 2).astype(np.float32))
    shading = np.asarray(light.resize((size, size), Image.Resampling.BICUBIC)) * rng.uniform(0.9, 1.08)
    rgb = np.asarray(canvas.image.reduce(_FINE)) * shading[..., None] + rng.normal(0, 2, (size, size, 1))
    return rgb.clip(0, 255).astype(np.uint8), objects


def _draw_fields(canvas: _Canvas) -> None:
    rng, reach, centre = canvas.rng, canvas.size * 0.75, canvas.size / 2
    angle = rng.uniform(0, np.pi)

    def edges() -> list[tuple[float, float]]:
        at = np.cumsum([-reach, *rng.uniform(80, 190, int(reach // 40) + 1)])
        return [(a, b) for a, b in pairwise(at) if a < reach]

    canvas.image.paste((84, 106, 70), (0, 0, *canvas.image.size))
    for x0, x1 in edges():
        for y0, y1 in edges():
            crop = sample_colour(rng, *_CROPS)
            canvas.fill(_turned(create_rectangle(x0 + 1, y0 + 1, x1 - 1, y1 - 1), angle, centre), crop)
            for y in np.arange(y0 + 4, y1 - 4, rng.uniform(5, 9)) if rng.random() < 0.5 else ():
                canvas.fill(_turned(create_rectangle(x0 + 3, y, x1 - 3, y + 1.5), angle, centre), crop * 0.93)


def _curve(canvas: _Canvas, offset: float, sway: float) -> Points:
    """A winding line right across the scene, `offset` from its centre; both in scene widths."""
    rng, along = canvas.rng, np.linspace(-1, 1, 120)
    waves = np.sin(along[:, None] * rng.uniform((3, 9), (6, 14)) + rng.uniform(0, 7, 2)) @ (sway, sway / 3)
    line = np.column_stack([along, offset + waves])
    return _turned(line * canvas.size, rng.uniform(0, 2 * np.pi), canvas.size / 2)


def _draw_roads(canvas: _Canvas) -> shapely.Geometry:
    rng = canvas.rng
    lines = [shapely.LineString(_curve(canvas, rng.uniform(0, 0.35), 0.015)) for _ in range(2)]
    for width, colour in ((7, (176, 170, 150)), (5.5, (104, 106, 110)), (0.3, (190, 190, 180))):
        for line in lines:
            canvas.fill_shape(line.buffer(width), colour)
    for line in lines:
        for at in rng.uniform(0, line.length - 1, canvas.size // 50):
            here, ahead = shapely.get_coordinates(shapely.line_interpolate_point(line, [at, at + 1]))
            car = create_rectangle(-4, 1, 4, 4.5) * rng.choice([-1, 1])
            paint = sample_colour(rng, (235, 235, 235), (180, 50, 45), (40, 45, 55), (70, 110, 170))
            canvas.fill(_turned(car, np.arctan2(*(ahead - here)[::-1]), here), paint)
    return shapely.MultiLineString(lines).buffer(8)


def _draw_water(canvas: _Canvas) -> shapely.Geometry:
    rng = canvas.rng
    coast = _curve(canvas, rng.uniform(0.12, 0.24), 0.04)
    seaward = _turned(coast[-1] - coast[0], np.pi / 2, 0)
    water = shapely.Polygon([*coast, coast[-1] + seaward, coast[0] + seaward]).buffer(0)
    deep = sample_colour(rng, (38, 84, 116), (40, 96, 112), (46, 78, 108))
    canvas.fill_shape(water.buffer(7), (206, 194, 158))
    canvas.fill_shape(water, deep + np.array([52, 62, 40]))
    for depth in range(3, 36, 4):
        canvas.fill_shape(water.buffer(-depth), deep, 70)
    return water


def _draw_objects(
    canvas: _Canvas, land: shapely.Geometry, water: shapely.Geometry
) -> list[tuple[str, Points]]:
    rng, objects = canvas.rng, []
    taken = shapely.Polygon()
    shapely.prepare([land, water])
    count = max(3, round(_OBJECTS_PER_PX * canvas.size**2 * rng.uniform(0.8, 1.2)))
    for name in rng.choice(CLASSES, count, p=[kind.frequency for kind in OBJECT_TYPES.values()]).tolist():
        kind = OBJECT_TYPES[name]
        parts, length, angle = kind.draw(rng), rng.uniform(*kind.length_px), rng.uniform(0, 2 * np.pi)
        shape = _turned(parts[0][0] * length, angle, 0)
        centres = rng.uniform(0, canvas.size, (100, 2))
        spots = shapely.polygons(shape + centres[:, None])
        free = shapely.contains(water if kind.on_water else land, spots) & shapely.disjoint(taken, spots)
        if not free.any():
            continue
        centre = centres[free.argmax()]
        taken |= spots[free.argmax()].envelope.buffer(8)
        canvas.shadow(shape + centre, kind.shadow_px)
        for points, colour in parts:
            canvas.fill(_turned(points * length, angle, centre), colour)
        objects.append((name, (shape + centre).round(2)))
    return objects


def _draw_trees(canvas: _Canvas, background: shapely.Geometry) -> None:
    rng = canvas.rng
    groves = rng.uniform(0, canvas.size, (canvas.size**2 // 20_000 + 1, 1, 2))
    trees = (groves + rng.normal(0, 1, (len(groves), 14, 2)) * rng.uniform(6, 30, groves.shape)).reshape(
        -1, 2
    )
    for x, y in trees[shapely.contains_xy(background.buffer(-7), *trees.T)]:
        radius, leaf = rng.uniform(3.5, 7), sample_colour(rng, (56, 92, 54), (70, 104, 56))
        canvas.shadow(create_disc(radius, x, y), 2)
        canvas.fill(create_disc(radius, x, y), leaf)
        canvas.fill(create_disc(radius * 0.55, x - 1, y - 1), leaf * 1.2)
