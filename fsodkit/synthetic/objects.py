"""The objects of the synthetic scenes, each a few coloured polygons of length 1 around the origin."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Points = NDArray[np.float64]
Parts = list[tuple[Points, ArrayLike]]
"""Polygons with their colours, from the ground up. The first is the object's outline."""


class ObjectType(NamedTuple):
    draw: Callable[[Generator], Parts]
    length_px: tuple[int, int]
    shadow_px: float
    frequency: float
    """Of all objects."""
    on_water: bool = False


def create_rectangle(x0: float, y0: float, x1: float, y1: float) -> Points:
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])


def create_disc(radius: float, x: float = 0, y: float = 0) -> Points:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles)])


def sample_colour(rng: Generator, *colours: tuple[int, int, int]) -> NDArray[np.float64]:
    """One of the colours, a little changed."""
    return rng.choice(colours) * rng.uniform(0.92, 1.05) + rng.normal(0, 4, 3)


def _mirrored(*half: tuple[float, float]) -> Points:
    return np.concatenate([half, np.multiply(half, (1, -1))[::-1]])


def _tank(rng: Generator) -> Parts:
    shell = sample_colour(rng, (235, 235, 230), (200, 205, 210), (215, 200, 170), (170, 190, 200))
    return [
        (create_disc(0.5), shell),
        (create_disc(0.43), shell * 0.68),
        (create_disc(0.39, 0.02), shell * 0.93),
        (create_rectangle(0, -0.02, 0.5, 0.02), shell * 0.6),
        (create_disc(0.06), shell * 0.55),
    ]


def _ship(rng: Generator) -> Parts:
    beam = rng.uniform(0.11, 0.15)
    hull = _mirrored((0.5, 0), (0.4, beam * 0.6), (0.25, beam), (-0.45, beam), (-0.5, beam * 0.6))
    parts: Parts = [
        (hull, (225, 225, 220)),
        (
            hull * (0.95, 0.8),
            sample_colour(rng, (150, 65, 50), (70, 115, 90), (130, 135, 140), (205, 195, 175)),
        ),
        (create_rectangle(-0.42, -beam * 0.8, -0.3, beam * 0.8), (245, 245, 245)),
    ]
    for x in (-0.25, -0.08, 0.09):
        cargo = sample_colour(rng, (205, 120, 50), (60, 100, 160), (185, 185, 185), (110, 50, 45))
        parts.append((create_rectangle(x, -beam * 0.55, x + 0.14, beam * 0.55), cargo))
    return parts


def _building(rng: Generator) -> Parts:
    half, hip = rng.uniform(0.27, 0.42), rng.choice([0.25, 0.5])
    roof = sample_colour(
        rng, (195, 105, 75), (150, 155, 165), (105, 135, 175), (215, 205, 185), (140, 95, 80)
    )
    slope = np.array([(-0.5, half), (0.5, half), (hip, 0), (-hip, 0)])
    return [
        (create_rectangle(-0.5, -half, 0.5, half), roof * 0.88),
        (slope, roof * 0.72),
        (-slope, roof * 1.05),
    ]


def _plane(rng: Generator) -> Parts:
    span, sweep = rng.uniform(0.42, 0.5), rng.uniform(0.08, 0.2)
    nose, tail = [(0.5, 0), (0.42, 0.055)], [(-0.46, 0.03), (-0.5, 0)]
    wing = [(0.16, 0.055), (0.04 - sweep, span), (-0.04 - sweep, span), (-0.06, 0.055)]
    fin = [(-0.34, 0.045), (-0.45, 0.19), (-0.5, 0.19)]
    paint = sample_colour(rng, (240, 240, 240), (205, 210, 220), (225, 220, 200))
    livery = sample_colour(rng, (200, 60, 55), (50, 90, 170), (90, 95, 100))
    return [
        (_mirrored(*nose, *wing, *fin, *tail), paint * 0.9),
        (_mirrored(*nose, (-0.3, 0.05), *tail), paint),
        (create_rectangle(-0.49, -0.018, -0.3, 0.018), livery),
        *((create_rectangle(0.07, y - 0.025, 0.19, y + 0.025), livery) for y in (-0.19, 0.19)),
    ]


def _court(rng: Generator) -> Parts:
    surface, white = sample_colour(rng, (60, 110, 170), (60, 135, 100), (195, 110, 75)), (240, 240, 235)
    areas = [(-0.39, -0.18, -0.23, 0.18), (0.23, -0.18, 0.39, 0.18)]
    areas += [(x, y, x + 0.19, y + 0.168) for x in (-0.205, 0.015) for y in (-0.18, 0.012)]
    return [
        (
            create_rectangle(-0.5, -0.3, 0.5, 0.3),
            sample_colour(rng, (70, 125, 95), (165, 85, 70), (95, 110, 130)),
        ),
        (create_rectangle(-0.41, -0.2, 0.41, 0.2), white),
        *((create_rectangle(*area), surface) for area in areas),
    ]


OBJECT_TYPES = {
    "tank": ObjectType(_tank, (25, 48), 4, 0.25),
    "ship": ObjectType(_ship, (42, 70), 1.5, 0.24, on_water=True),
    "building": ObjectType(_building, (28, 55), 3.5, 0.27),
    "plane": ObjectType(_plane, (42, 68), 3, 0.12),
    "court": ObjectType(_court, (42, 62), 0, 0.12),
}
