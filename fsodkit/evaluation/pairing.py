"""Reindexing detections to the ground truth's images and classes. Classes match by name, never by index."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fsodkit.errors import InputError
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.formats.labels import LabelledData
from fsodkit.formats.raw_annotations import DEFAULT_CLASS, format_quoted_list
from fsodkit.structures.boxes import Ints
from fsodkit.structures.dataset import Dataset, Image, normalize_class_name
from fsodkit.structures.instances import Instances

log = logging.getLogger(__name__)

FORMATS_WITHOUT_EMPTY_IMAGES = ("csv", "vector", "yolo")


def match_class_indices(names: Sequence[str], candidates: Sequence[str]) -> Ints:
    """Return the index in `candidates` of each of `names`, compared by normalized name; -1 if absent."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(candidates)}
    return np.array([index_by_name.get(normalize_class_name(name), -1) for name in names], np.int64)


def remap_indices(instances: Instances, image_map: Ints, label_map: Ints) -> Instances:
    """Return `instances` with their indices looked up in the two tables. Rows that map to -1 are dropped."""
    instances = replace(
        instances, image_indices=image_map[instances.image_indices], labels=label_map[instances.labels]
    )
    return instances[(instances.image_indices >= 0) & (instances.labels >= 0)]


def filter_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Return `dataset` with only those of its classes that are in `classes`, and their instances."""
    kept = tuple(compress(dataset.classes, match_class_indices(dataset.classes, classes) >= 0))
    instances = remap_indices(
        dataset.instances, np.arange(len(dataset.images)), match_class_indices(dataset.classes, kept)
    )
    return Dataset(dataset.images, kept, instances, tuple(name for name in dataset.novel if name in kept))


def align_datasets(detections: LabelledData, ground_truth: LabelledData) -> tuple[Instances, Dataset]:
    """Return the detections, reindexed to the ground truth's images and classes, and that ground truth.

    If the ground truth's format cannot list empty images, placeholders are appended for unmatched images.
    """
    dataset = ground_truth.dataset
    instances = detections.dataset.instances
    if not len(instances):
        return instances, dataset
    detections_path = detections.files[0]
    truth_path = ground_truth.files[0]
    image_map = _match_images(detections, ground_truth)
    label_map = _match_labels(detections, ground_truth)
    unmatched_paths = [
        detections.dataset.images[index].path
        for index in np.unique(instances.image_indices)
        if image_map[index] < 0
    ]
    if unmatched_paths:
        unmatched_names = format_quoted_list(unmatched_paths, 3)
        if (image_map < 0).all() or ground_truth.format not in FORMATS_WITHOUT_EMPTY_IMAGES:
            raise InputError(
                f"{detections_path} has detections in {unmatched_names}, and {truth_path} has no such image "
                f"(it has {format_quoted_list((image.path for image in dataset.images), 3)}). "
                "Pass the ground truth of the same images as --truth."
            )
        log.warning(
            "%s has no label in %s: every detection there is a false positive.", truth_path, unmatched_names
        )
        unlabelled_count = int((image_map < 0).sum())
        image_map[image_map < 0] = len(dataset.images) + np.arange(unlabelled_count)
        placeholders = (Image("unlabelled", "", 0, 0),) * unlabelled_count
        dataset = replace(dataset, images=dataset.images + placeholders)
    unknown_classes = format_quoted_list(
        detections.dataset.classes[label] for label in np.unique(instances.labels) if label_map[label] < 0
    )
    if (label_map < 0).all():
        raise InputError(
            f"{detections_path} has the classes {unknown_classes}, and {truth_path} has "
            f"{format_quoted_list(dataset.classes)}. They are matched by name, or by id between COCO files: "
            "rename them, or select the ground truth's class field with --label-field."
        )
    if unknown_classes:
        log.warning("%s has no class %s: those detections are not scored.", truth_path, unknown_classes)
    return remap_indices(instances, image_map, label_map), dataset


def _match_images(detections: LabelledData, ground_truth: LabelledData) -> Ints:
    """Return the ground-truth index of each image of `detections`, or -1.

    Images match by name. A COCO results list has only ids: against COCO ground truth, a numeric id is never
    treated as a file name.
    """
    images = detections.dataset.images
    truth_images = ground_truth.dataset.images
    index_by_id: dict[object, int] = {
        image_id: index for index, image_id in enumerate(ground_truth.image_ids) if image_id is not None
    }
    index_by_id_text = {str(image_id): index for image_id, index in index_by_id.items()}
    image_map = np.full(len(images), -1)
    names = {}
    for index, (image, image_id) in enumerate(zip(images, detections.image_ids, strict=True)):
        if image_id is not None and image.path == str(image_id):  # the image has an id and no name
            image_map[index] = index_by_id.get(image_id, index_by_id_text.get(str(image_id), -1))
            if index_by_id and (image_id in index_by_id or not isinstance(image_id, str)):
                continue
        names[index] = image.path or _get_only_image_path(detections, ground_truth)
    if names and len(images) == 1 and [image.path for image in truth_images] == [""]:
        return np.zeros(1, np.int64)
    rows = list(names)
    matches = ImageMatcher.from_images(truth_images).match_all(list(names.values()), detections.files[0])
    image_map[rows] = np.where(np.less(matches, 0), image_map[rows], matches)
    return image_map


def _get_only_image_path(detections: LabelledData, ground_truth: LabelledData) -> str:
    if len(ground_truth.dataset.images) > 1:
        raise InputError(
            f"{detections.files[0]} does not say which image each box is in. Add an 'image' column."
        )
    return ground_truth.dataset.images[0].path


def _match_labels(detections: LabelledData, ground_truth: LabelledData) -> Ints:
    """Return the ground-truth index of each class of `detections`, or -1."""
    names = detections.dataset.classes
    truth_names = ground_truth.dataset.classes
    if len(names) == len(truth_names) == 1 and DEFAULT_CLASS in (*names, *truth_names):
        return np.zeros(1, np.int64)
    label_map = match_class_indices(names, truth_names)
    if truth_names == (DEFAULT_CLASS,):
        detected_labels = np.unique(detections.dataset.instances.labels)
        if len(detected_labels) == 1:  # an artifact also lists the classes that have no detections
            label_map[detected_labels] = 0
    label_by_id = {str(category_id): label for category_id, label in ground_truth.category_ids.items()}
    for category_id, label in detections.category_ids.items():
        if label_by_id and names[label] == str(category_id):
            label_map[label] = label_by_id.get(str(category_id), -1)
    return label_map
