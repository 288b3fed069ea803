"""Giving detections their polygons or oriented boxes: from the examples, the detector or the segmenter."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import shapely

from fsodkit.artifacts.files import replace_atomically
from fsodkit.artifacts.schemas.detections import read_detections, write_detections
from fsodkit.inference.polygonization import extract_polygon, fit_rectangles
from fsodkit.progress import track
from fsodkit.scenes.ground import compute_ground_matrices
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene, SceneSource
from fsodkit.settings.geometry import NO_SEGMENTER, GeometrySettings
from fsodkit.structures.boxes import Flags, Floats, Ints, compute_areas, compute_centres, intersect_boxes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.shapely_conversion import Geometries, convert_from_shapely, convert_to_shapely
from fsodkit.structures.shapes import build_shapes, find_quadrilaterals
lazy from fsodkit.detector.segmenter import ImageSource, Segmenter
lazy from fsodkit.runtime.device import Runtime

log = logging.getLogger(__name__)

_CHUNK_SIZE = 1024
"""Detections between checkpoints."""
_MAX_OPEN_SCENES = 64
_STRIP_HEIGHT_PX = 1024
_MIN_PREDICTED_IOU = 0.5
_MAX_OUTLINE_FILL = 0.9
"""A quadrilateral that covers more of its bounds is a box, perhaps rotated by a reprojection."""


@dataclass(frozen=True)
class ShapeFitter:
    """Fits the shapes that `settings` select. The segmenter is loaded only when a detection needs it."""

    settings: GeometrySettings
    device: str = "auto"
    precision: str = "auto"

    @cached_property
    def segmenter(self) -> Segmenter:
        return Segmenter(Runtime.select(self.device, self.precision), self.settings.segmenter)

    def add_shapes(
        self,
        detections: Dataset,
        selected: Flags,
        input_spec: InputSpec,
        scratch: Path | None = None,
        sources: tuple[SceneSource, ...] | None = None,
    ) -> Dataset:
        """Return `detections` with polygons and `shape_sources` for the rows in the (N,) mask `selected`.

        An example keeps the outline that it was drawn with, and a learned oriented box needs no segmenter.
        Where a mask fails, the row keeps its learned oriented box, or else has no polygon.

        Args:
            input_spec: How the scenes are rendered.
            scratch: A directory for checkpoints, from which an interrupted call resumes.
            sources: What each image is read from; by default, its path.
        """
        if not self.settings.has_polygons:
            return detections
        instances = detections.instances
        is_example = instances.origin == Origin.EXAMPLE
        is_drawn = is_example.copy()
        is_drawn[is_example] = _find_outlines(instances[is_example])
        shapes = convert_to_shapely(instances)
        shapes[is_example] = None
        shapes[is_drawn] = build_shapes(instances[is_drawn])
        shape_sources = np.where(is_drawn, ShapeSource.EXAMPLE, instances.shape_sources).astype(np.uint8)
        is_oriented = self.settings.geometry == "oriented"
        is_final = is_drawn | (is_oriented & ~shapely.is_missing(shapes))
        image_boxes = np.reshape([(0, 0, image.width, image.height) for image in detections.images], (-1, 4))
        visible_boxes = intersect_boxes(instances.boxes, image_boxes[instances.image_indices])
        is_final |= self.settings.segmenter == NO_SEGMENTER
        rows = np.flatnonzero(selected & ~is_final & (compute_areas(visible_boxes) > 0))
        images = _Images(sources or tuple(image.path for image in detections.images), image_boxes, input_spec)

        prompts = replace(instances, boxes=visible_boxes, polygons=None)[rows]
        failure_count = 0
        if len(rows):
            for index, polygon in track(self._segment(prompts, images, scratch), "Segmenting", len(rows)):
                if polygon is None:
                    failure_count += 1
                else:
                    shapes[rows[index]] = polygon
                    shape_sources[rows[index]] = ShapeSource.SEGMENTER
            log.info("Segmented %d objects; %d masks were rejected", len(rows), failure_count)
        if is_oriented:
            is_fitted = ~shapely.is_missing(shapes) & ~find_quadrilaterals(shapes)
            is_fitted[rows] = shape_sources[rows] == ShapeSource.SEGMENTER
            matrices = images.read_ground_matrices(instances[is_fitted])
            is_mask = shape_sources[is_fitted] == ShapeSource.SEGMENTER
            shapes[is_fitted] = fit_rectangles(shapes[is_fitted], matrices, is_mask)
        shaped = replace(instances, polygons=convert_from_shapely(shapes), shape_sources=shape_sources)
        return replace(detections, instances=shaped)

    def _segment(
        self, prompts: Instances, images: _Images, scratch: Path | None
    ) -> Iterator[tuple[int, shapely.Polygon | None]]:
        """Yield the index and the polygon of each of `prompts`."""
        for chunk_index, rows in enumerate(_plan_chunks(prompts)):
            chunk = prompts[rows]
            path = scratch and scratch / f"shapes-{chunk_index}.npz"
            if path and path.exists():
                yield from zip(rows, convert_to_shapely(read_detections(path).instances), strict=True)
                continue
            polygons: Geometries = np.full(len(rows), None)
            for index, polygon in self._segment_chunk(chunk, images):
                polygons[index] = polygon
                yield rows[index], polygon
            if path:
                with replace_atomically(path) as temporary_path:
                    segmented = replace(chunk, polygons=convert_from_shapely(polygons))
                    write_detections(temporary_path, Dataset((), (), segmented))

    def _segment_chunk(
        self, prompts: Instances, images: _Images
    ) -> Iterator[tuple[int, shapely.Polygon | None]]:
        with ExitStack() as stack:
            open_scene = cache(lambda index: stack.enter_context(images.open_scene(index)))
            source = ImageSource(
                images.boxes[:, 2:], lambda index, window, size: open_scene(index).picture(window, size)[0]
            )
            for masks in self.segmenter.segment_boxes(source, prompts.boxes, prompts.image_indices):
                for row, index in enumerate(masks.prompt_indices):
                    image_box = images.boxes[prompts.image_indices[index]]
                    polygon = extract_polygon(
                        masks.logits[row, 0], masks.windows[row], prompts.boxes[index], image_box
                    )
                    yield index, polygon if masks.predicted_iou[row, 0] >= _MIN_PREDICTED_IOU else None


@dataclass(frozen=True)
class _Images:
    sources: tuple[SceneSource, ...]
    boxes: Ints
    """(M, 4) the bounds of each image."""
    input_spec: InputSpec

    def open_scene(self, index: int) -> Scene:
        return Scene(self.sources[index], input_spec=self.input_spec)

    def read_ground_matrices(self, instances: Instances) -> Floats:
        """Return the (N, 2, 2) map from pixels to the ground at each instance; the identity if unknown."""
        matrices = np.full((len(instances), 2, 2), np.nan)
        numbered = replace(instances, ids=np.arange(len(instances)), polygons=None)
        for index, members in enumerate(numbered.split_by_image(len(self.sources))):
            if len(members):
                with self.open_scene(index) as scene:
                    if scene.georeference:
                        centres = compute_centres(members.boxes)
                        matrices[members.ids] = compute_ground_matrices(scene.georeference, centres)
        return np.where(np.isfinite(matrices).all((1, 2), keepdims=True), matrices, np.eye(2))


def _find_outlines(examples: Instances) -> Flags:
    """Return the mask of `examples` that were drawn as outlines. In a class of mostly outlines, all were."""
    shapes = build_shapes(examples)
    fills = shapely.area(shapes) / compute_areas(shapely.bounds(shapes)).clip(1e-12)
    is_outline = ~find_quadrilaterals(shapes) | (fills < _MAX_OUTLINE_FILL)
    fractions = np.bincount(examples.labels, is_outline) / np.bincount(examples.labels).clip(1)
    return is_outline | (fractions[examples.labels] >= 0.5)


def _plan_chunks(prompts: Instances) -> Iterator[Ints]:
    """Yield the rows of `prompts` in groups of neighbours, down each image in turn."""
    x, y = compute_centres(prompts.boxes).T
    order = np.lexsort((x, y // _STRIP_HEIGHT_PX, prompts.image_indices))
    _, image_starts = np.unique(prompts.image_indices[order], return_index=True)
    for rows in np.split(order, image_starts[_MAX_OPEN_SCENES::_MAX_OPEN_SCENES]):
        yield from np.array_split(rows, -(-len(rows) // _CHUNK_SIZE))
