"""The attributes that the output formats share: sources and ground measurements."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsodkit.formats.fields import EXAMPLE_SOURCE, GEOMETRY_SOURCE_FIELD, MODEL_SOURCE, SOURCE_FIELD
from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.ground import measure_shapes
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.boxes import Floats
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.shapes import build_geometries


def list_shape_sources(instances: Instances, geometry: Geometry) -> NDArray[np.object_]:
    """Return each instance's `geometry_source`. Boxes and points always come from the box."""
    names = np.array([source.name.lower() for source in ShapeSource], object)
    return names[instances.shape_sources * (geometry in ("oriented", "polygon"))]


def build_source_fields(
    instances: Instances, geometry: Geometry, with_source: bool
) -> dict[str, NDArray[Any]]:
    """Return the column `source` if `with_source`, and `geometry_source` unless `geometry` is `box`."""
    fields = {}
    if with_source:
        is_example = instances.origin == Origin.EXAMPLE
        fields[SOURCE_FIELD] = np.where(is_example, EXAMPLE_SOURCE, MODEL_SOURCE).astype(object)
    if geometry != "box":
        fields[GEOMETRY_SOURCE_FIELD] = list_shape_sources(instances, geometry)
    return fields


def measure_instances(
    instances: Instances, georeferences: Sequence[Georeference | None], geometry: Geometry
) -> dict[str, Floats]:
    """Return the columns of `measure_shapes`; none if no image has a CRS. A point is measured as its box.

    `georeferences` has that of each image.
    """
    if not any(georeference and georeference.crs for georeference in georeferences):
        return {}
    shapes = build_geometries(instances, "box" if geometry == "point" else geometry)
    columns = measure_shapes(shapes, None)
    numbered = replace(instances, ids=np.arange(len(instances)), polygons=None)
    for members, georeference in zip(numbered.split_by_image(len(georeferences)), georeferences, strict=True):
        if len(members):
            for name, values in measure_shapes(shapes[members.ids], georeference).items():
                columns[name][members.ids] = values
    return columns
