"""Galleries of true positives, false negatives and false positives, cropped from the scenes."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fsodkit.errors import InputError
from fsodkit.evaluation.error_analysis import (
    BACKGROUND,
    CLASSIFICATION_ERROR,
    DUPLICATE,
    FALSE_NEGATIVE,
    LOCALIZATION_ERROR,
    TRUE_POSITIVE,
    ErrorAnalysis,
)
from fsodkit.formats.image_matching import split_path
from fsodkit.report.crops import Crop, Gallery, build_crop, select_round_robin
from fsodkit.scenes.reader import Scene
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.boxes import Ints, compute_sizes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapes import build_geometries

log = logging.getLogger(__name__)

MAX_CROPS = 18
_MAX_BOX_SIZE_PX = 2048  # the window around a larger box would be slow to read

_DETECTION_CAPTIONS = {
    TRUE_POSITIVE: "score {score:.2f}",
    LOCALIZATION_ERROR: "{score:.2f}, loose box",
    CLASSIFICATION_ERROR: "{score:.2f}, labelled {object_class}",
    DUPLICATE: "{score:.2f}, duplicate",
    BACKGROUND: "{score:.2f}, background",
}
_OBJECT_CAPTIONS = {
    TRUE_POSITIVE: "scored only {score:.2f}",
    LOCALIZATION_ERROR: "loose box, {score:.2f}",
    CLASSIFICATION_ERROR: "detected as {detected_class}, {score:.2f}",
    FALSE_NEGATIVE: "no detection",
}


class _CropRequest(NamedTuple):
    image_index: int
    instances: dict[str, Instances]
    """One row for each role."""
    class_name: str
    caption: str


def build_scene_galleries(
    analysis: ErrorAnalysis,
    ground_truth: Dataset,
    open_scene: Callable[[str], Scene],
    geometry: Geometry = "box",
) -> dict[str, Gallery]:
    """Return the galleries `hits`, `misses` and `false_alarms`. `open_scene` opens an image by its path.

    True positives and false negatives are sampled with a fixed seed. False positives are the top-scoring.
    Each is drawn as `geometry`.
    """
    is_novel = np.isin(ground_truth.classes, ground_truth.novel)
    has_pixels = np.array([image.width > 0 for image in ground_truth.images])

    def select_rows(instances: Instances, rows: Ints) -> list[int]:
        is_small = compute_sizes(instances.boxes[rows]).max(1) <= _MAX_BOX_SIZE_PX
        rows = rows[has_pixels[instances.image_indices[rows]] & is_small]
        return rows[select_round_robin(instances.labels[rows], is_novel, MAX_CROPS)].tolist()

    rng = np.random.default_rng(0)
    is_true_positive = analysis.detection_types == TRUE_POSITIVE
    true_positives = rng.permutation(np.flatnonzero(analysis.above_threshold & is_true_positive))
    false_negatives = rng.permutation(np.flatnonzero(analysis.false_negatives))
    false_positives = np.flatnonzero(analysis.above_threshold & ~is_true_positive)
    false_positives = false_positives[np.argsort(-analysis.detections.scores[false_positives], kind="stable")]

    galleries = {}
    requests: list[tuple[str, _CropRequest]] = []
    for key, instances, rows, build_request in (
        ("hits", analysis.detections, true_positives, _build_detection_request),
        ("misses", analysis.ground_truth, false_negatives, _build_object_request),
        ("false_alarms", analysis.detections, false_positives, _build_detection_request),
    ):
        galleries[key] = Gallery(total=len(rows), chips=[])
        for row in select_rows(instances, rows):
            requests.append((key, build_request(analysis, ground_truth.classes, row)))
    crops = _read_crops([request for _, request in requests], ground_truth, open_scene, geometry)
    for index, (key, _) in enumerate(requests):
        if index in crops:
            galleries[key]["chips"].append(crops[index])
    return galleries


def _build_detection_request(analysis: ErrorAnalysis, classes: tuple[str, ...], row: int) -> _CropRequest:
    detections = analysis.detections
    object_index = analysis.matched_objects[row]
    roles = {}
    object_class = ""
    if object_index >= 0:
        roles["truth"] = analysis.ground_truth[np.array([object_index])]
        object_class = classes[analysis.ground_truth.labels[object_index]]
    roles["found"] = detections[np.array([row])]
    template = _DETECTION_CAPTIONS[analysis.detection_types[row]]
    caption = template.format(score=detections.scores[row], object_class=object_class)
    return _CropRequest(detections.image_indices[row], roles, classes[detections.labels[row]], caption)


def _build_object_request(analysis: ErrorAnalysis, classes: tuple[str, ...], row: int) -> _CropRequest:
    objects = analysis.ground_truth
    detections = analysis.detections
    detection_index = analysis.matched_detections[row]
    roles = {"truth": objects[np.array([row])]}
    caption = _OBJECT_CAPTIONS[analysis.object_types[row]]
    if detection_index >= 0:
        roles["found"] = detections[np.array([detection_index])]
        detected_class = classes[detections.labels[detection_index]]
        caption = caption.format(score=detections.scores[detection_index], detected_class=detected_class)
    return _CropRequest(objects.image_indices[row], roles, classes[objects.labels[row]], caption)


def _read_crops(
    requests: list[_CropRequest],
    ground_truth: Dataset,
    open_scene: Callable[[str], Scene],
    geometry: Geometry,
) -> dict[int, Crop]:
    """Return the crops by request index, opening each scene once. An unreadable scene is only a warning."""
    indices_by_image = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_image[request.image_index].append(index)
    crops = {}
    for image_index, indices in sorted(indices_by_image.items()):
        try:
            with open_scene(ground_truth.images[image_index].path) as scene:
                for index in indices:
                    crops[index] = _read_crop(scene, requests[index], geometry)
        except InputError as error:
            log.warning("The report omits the crops of an unreadable image. %s", error)
    return crops


def _read_crop(scene: Scene, request: _CropRequest, geometry: Geometry) -> Crop:
    boxes = {role: instance.boxes[0] for role, instance in request.instances.items()}
    shapes = {role: build_geometries(instance, geometry)[0] for role, instance in request.instances.items()}
    x, y = np.reshape(list(boxes.values()), (-1, 2)).mean(0)
    return build_crop(
        lambda window, size: scene.picture(window, size)[0],
        (scene.width, scene.height),
        boxes,
        request.class_name,
        request.caption,
        f"{split_path(scene.path)[-1]} at {x:.0f}, {y:.0f}",
        None if geometry == "box" else shapes,
    )
