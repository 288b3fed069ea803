"""Detections as arrays, as GeoJSON and as an image."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy import shapely

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Ref, Workspace
from fsodkit.report.drawing import draw_boxes
from fsodkit.scenes.georeference import WGS84, Georeference
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene, SceneSource
from fsodkit.settings.geometry import Geometry
from fsodkit.stages.shapes import add_missing_shapes, get_shape_settings, read_input_spec
from fsodkit.structures.boxes import Floats, Ints
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Origin
from fsodkit.structures.shapely_conversion import Geometries
from fsodkit.structures.shapes import build_geometries
lazy from fsodkit.formats.writers.attributes import list_shape_sources, measure_instances
lazy from fsodkit.formats.writers.vector import build_features
lazy from fsodkit.inference.mosaic import merge_scenes


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """N detections in one or more images. Indexing with a mask, an index array or a slice selects rows."""

    dataset: Dataset
    """The images, the classes, and the detections as `Instances`."""
    sources: tuple[SceneSource, ...]
    """What each image is read from when it is drawn."""
    input_spec: InputSpec
    """How the model saw the images."""
    georeferences: tuple[Georeference | None, ...] | None = None
    """Of each image; None to read them from `sources` when they are needed."""
    geometry: Geometry = "box"
    """The type of `shapes`."""

    @property
    def boxes(self) -> Floats:
        """(N, 4) `xmin, ymin, xmax, ymax` in the pixels of each one's image."""
        return self.dataset.instances.boxes

    @property
    def shapes(self) -> Geometries:
        """(N,) shapely polygons, or points, in the pixels of each one's image."""
        return build_geometries(self.dataset.instances, self.geometry)

    @property
    def geometry_sources(self) -> NDArray[np.str_]:
        """(N,) where each shape came from: `segmenter`, `detector`, `example` or `box`."""
        return list_shape_sources(self.dataset.instances, self.geometry).astype(str)

    @property
    def measurements(self) -> dict[str, Floats]:
        """(N,) `length_m`, `width_m`, `area_m2`, `angle_deg`, `longitude` and `latitude`, given a CRS."""
        return measure_instances(self.dataset.instances, self._read_georeferences(), self.geometry)

    def _read_georeferences(self) -> tuple[Georeference | None, ...]:
        return self.georeferences or tuple(map(_read_georeference, self.sources))

    @property
    def scores(self) -> Floats:
        """(N,) from 0 to 1."""
        return self.dataset.instances.scores

    @property
    def labels(self) -> NDArray[np.str_]:
        """(N,) class names."""
        return np.array(self.classes)[self.class_indices]

    @property
    def classes(self) -> tuple[str, ...]:
        """Every class of the model."""
        return self.dataset.classes

    @property
    def class_indices(self) -> Ints:
        """(N,) indices into `classes`."""
        return self.dataset.instances.labels

    @property
    def images(self) -> tuple[str, ...]:
        """The path of every image."""
        return tuple(image.path for image in self.dataset.images)

    @property
    def image_indices(self) -> Ints:
        """(N,) indices into `images`."""
        return self.dataset.instances.image_indices

    def __len__(self) -> int:
        return len(self.dataset.instances)

    def __getitem__(self, rows: Any) -> Self:
        instances = self.dataset.instances[np.atleast_1d(np.arange(len(self))[rows])]
        return replace(self, dataset=replace(self.dataset, instances=instances))

    def __repr__(self) -> str:
        return f"Detections({self.dataset.instances.count_by_class(self.classes)}, images={len(self.images)})"

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """A GeoJSON FeatureCollection: in WGS84 with each object once,
        or in pixels if any image has no CRS."""
        georeferences = self._read_georeferences()
        with_source = bool((self.dataset.instances.origin == Origin.EXAMPLE).any())
        if all(georeferences):
            polygons, fields = build_features(
                merge_scenes(self.dataset, georeferences), georeferences, WGS84, with_source, self.geometry
            )
        else:
            polygons, fields = build_features(
                self.dataset, [None] * len(georeferences), "", with_source, self.geometry
            )
        rows = zip(polygons, *(column.tolist() for column in fields.values()), strict=True)
        features = [
            {
                "type": "Feature",
                "geometry": polygon.__geo_interface__,
                "properties": {
                    name: None if value != value else value
                    for name, value in zip(fields, values, strict=True)
                },
            }
            for polygon, *values in rows
        ]
        return {"type": "FeatureCollection", "features": features}

    def draw(self, image_index: int = 0, max_size: int = 1024) -> Image.Image:
        """Return the image `image_index` with its detections, reduced to at most `max_size` pixels a side."""
        source = self.sources[image_index]
        if getattr(source, "closed", False):  # a rasterio dataset that has been closed since
            source = self.images[image_index]
        with Scene(source, input_spec=self.input_spec) as scene:
            scale = min(1, max_size / max(scene.width, scene.height))
            size = max(1, round(scale * scene.width)), max(1, round(scale * scene.height))
            pixels, _ = scene.picture((0, 0, scene.width, scene.height), size)
        shown = self[self.image_indices == image_index % len(self.sources)]
        shapes = None if self.geometry == "box" else shapely.transform(shown.shapes, lambda xy: xy * scale)
        return draw_boxes(
            pixels, scale * shown.boxes, shown.class_indices, self.classes, shown.scores, shapes_px=shapes
        )

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.draw().save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()


def load_detections(
    detections: Ref = None, min_score: float | None = None, *, workspace: Workspace | str | Path | None = None
) -> Detections:
    """Load the result of `predict` or `find`.

    Args:
        detections: An artifact, its path, or `detections:vN` or `detections:TAG`; by default, the latest.
        min_score: The lowest score returned; by default, the model's own threshold. Detections below the
            threshold that the artifact's shapes were fitted from are segmented now.
    """
    workspace = Workspace.open(workspace)
    artifact = workspace.resolve(
        detections, ("detections",), hint="Run `fsodkit predict` or `fsodkit find` first."
    )
    min_score = artifact.manifest.summary["min_score"] if min_score is None else min_score
    dataset = add_missing_shapes(
        workspace, artifact, read_detections(artifact.file(DETECTIONS_FILE)), min_score
    )
    sources = tuple(image.path for image in dataset.images)
    geometry = get_shape_settings(artifact).geometry
    result = Detections(dataset, sources, read_input_spec(workspace, artifact), geometry=geometry)
    return result[result.scores >= min_score]


def _read_georeference(source: SceneSource) -> Georeference | None:
    with Scene(source) as scene:
        return scene.georeference
