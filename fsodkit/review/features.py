"""What a reviewer marks on a scene, in its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Self

import numpy as np
import shapely

from fsodkit.structures.boxes import Flags, Floats, compute_areas
from fsodkit.structures.instances import Instances
from fsodkit.structures.polygons import Polygons
from fsodkit.structures.shapely_conversion import convert_from_shapely, convert_to_shapely

type Box = tuple[float, float, float, float]
"""`xmin, ymin, xmax, ymax` in pixels. A point has no extent."""


class Role(StrEnum):
    """The layers of an edits file, each named after the flag that reads it."""

    EXAMPLES = "examples"
    REJECTS = "rejects"
    COMPLETE = "complete"
    """Areas in which every object is an example."""
    TRUTH = "truth"
    """The objects in the sample plots. They are never trained on."""


TRAINING_ROLES = (Role.EXAMPLES, Role.REJECTS, Role.COMPLETE)
"""The layers that `find` reads, each as the argument of its name."""

type FeatureKey = tuple[Role, int]


@dataclass(frozen=True)
class Feature:
    """A point or a polygon on one scene."""

    role: Role
    image_index: int
    geometry: shapely.Geometry
    label: str = ""
    fid: int | None = None
    """The feature id in its layer, which is never reused; None until the feature is saved."""

    @classmethod
    def from_box(cls, role: Role, image_index: int, box: Sequence[float], label: str = "") -> Self:
        """Return the rectangle `box`, rounded to 0.01 px, or a point if it has no extent."""
        xmin, ymin, xmax, ymax = (round(float(value), 2) for value in box)
        is_point = xmin == xmax and ymin == ymax
        geometry = shapely.Point(xmin, ymin) if is_point else shapely.box(xmin, ymin, xmax, ymax)
        return cls(role, image_index, geometry, label)

    @cached_property
    def box(self) -> Box:
        xmin, ymin, xmax, ymax = (round(value, 2) for value in self.geometry.bounds)
        return xmin, ymin, xmax, ymax

    @property
    def centre(self) -> shapely.Point:
        """Of `box`. It decides which plot or area an object belongs to."""
        return shapely.Point(np.reshape(self.box, (2, 2)).mean(0))

    @property
    def key(self) -> FeatureKey:
        assert self.fid is not None
        return self.role, self.fid


@dataclass(frozen=True)
class Change:
    """Features that are added and removed in one transaction."""

    added: Sequence[Feature] = field(default_factory=tuple)
    removed: Sequence[Feature] = field(default_factory=tuple)

    def invert(self) -> Change:
        return Change(self.removed, self.added)


def create_features(
    role: Role, instances: Instances, classes: Sequence[str], is_outline: Flags | bool = True
) -> list[Feature]:
    """Return a feature for each of `instances`, whose labels index `classes`.

    A row keeps its polygon if it has one and the (N,) mask `is_outline` selects it; otherwise its box.
    """
    polygons = np.where(is_outline, convert_to_shapely(instances), np.array(None))
    rows = zip(instances.image_indices.tolist(), instances.boxes, instances.labels, polygons, strict=True)
    return [
        Feature(role, index, polygon, classes[label])
        if polygon
        else Feature.from_box(role, index, box, classes[label])
        for index, box, label, polygon in rows
    ]


def stack_outlines(features: Sequence[Feature]) -> Polygons | None:
    """Return the polygons of `features`, with no ring for a point or an axis-aligned box."""
    geometries = np.array([feature.geometry for feature in features], object)
    areas = shapely.area(geometries)
    is_box = np.isclose(areas, compute_areas(shapely.bounds(geometries)), rtol=1e-4)
    geometries[is_box | (areas == 0)] = None
    return convert_from_shapely(geometries)


def stack_boxes(features: Sequence[Feature]) -> Floats:
    """Return the (N, 4) bounds of `features`."""
    return np.array([feature.box for feature in features], np.float64).reshape(-1, 4)
