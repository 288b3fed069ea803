"""The training subset of a `splits` or `tiles` artifact, and the model card that describes it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.errors import InputError
from fsodkit.scenes.bands import select_bands
from fsodkit.scenes.input_spec import BandLayout, BandSelection, InputSpec, count_channels
from fsodkit.scenes.reader import Scene
from fsodkit.settings.detector import DetectorSettings
from fsodkit.structures.boxes import compute_sizes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import find_informative_polygons

_MAX_INSPECTED_IMAGES = 500
_MIN_INFORMATIVE_FRACTION = 0.1


def read_training_set(workspace: Workspace, data: Artifact, with_polygons: bool = False) -> Dataset:
    """Return the training images of the splits or tiles `data`. The test labels go no further than this."""
    if data.kind == "tiles":
        return read_tiles(data.path, with_polygons).filter_subset("train")
    workspace.check_sources(data)
    return read_splits(data.path, with_polygons).filter_subset("train")


def restrict_labels(
    dataset: Dataset, classes: Sequence[str], fully_labelled: Sequence[str], ids: Iterable[int] = ()
) -> Dataset:
    """Return `dataset` with only the labels that a stage may see, renumbered to index `classes`.

    Args:
        fully_labelled: The classes whose every object is kept.
        ids: The other objects that are kept.
    """
    instances = dataset.instances
    kept_labels = [dataset.classes.index(name) for name in fully_labelled]
    instances = instances[np.isin(instances.labels, kept_labels) | np.isin(instances.ids, list(ids))]
    new_labels = np.array([classes.index(name) if name in classes else -1 for name in dataset.classes])
    return replace(
        dataset, classes=tuple(classes), instances=replace(instances, labels=new_labels[instances.labels])
    )


def filter_labelled_scenes(dataset: Dataset) -> Dataset:
    """Return the images of `dataset` that have a label, and the other tiles of their scenes."""
    scenes = np.array([image.scene or image.id for image in dataset.images])
    return dataset.filter_images(np.isin(scenes, np.unique(scenes[dataset.instances.image_indices])))


def find_oriented_labels(instances: Instances) -> tuple[int, ...]:
    """Return the labels of the classes in which a tenth of the objects have a polygon that is not a box."""
    is_informative = find_informative_polygons(instances)[~instances.ignore]
    labels = instances.labels[~instances.ignore]
    fractions = np.bincount(labels, is_informative) / np.bincount(labels).clip(1)
    return tuple(np.flatnonzero(fractions >= _MIN_INFORMATIVE_FRACTION).tolist())


def restrict_polygons(dataset: Dataset, labels: Sequence[int]) -> Dataset:
    """Return `dataset` with polygons only for the classes `labels`."""
    instances = dataset.instances
    polygons = None
    if labels and instances.polygons:
        polygons = instances.polygons.mask_rows(np.isin(instances.labels, labels))
    return replace(dataset, instances=replace(instances, polygons=polygons))


def create_card(
    train: Dataset, detector: DetectorSettings, data: Artifact, bands: BandSelection | None
) -> ModelCard:
    """Return the card of a model that works at the median ground resolution of the labelled images
    of `train`.

    Its bands are `bands`, else those that were selected for the artifact `data`.
    """
    data_settings = data.manifest.settings
    spec = InputSpec(bands=bands or data_settings.get("bands"), alpha=data_settings.get("alpha", "auto"))
    resolutions = []
    layout_counts: Counter[BandLayout] = Counter()
    path_by_layout: dict[BandLayout, str] = {}
    has_percentile_tiles = False
    labelled = np.unique(train.instances.image_indices).tolist()
    for index in labelled[:: 1 + len(labelled) // _MAX_INSPECTED_IMAGES]:
        with Scene(train.images[index].path) as scene:
            if scene.georeference:
                resolutions.append(scene.georeference.resolution_m)
            if isinstance(spec.bands, tuple) and not scene.rendered:
                select_bands(scene.path, scene.raster, scene.band_layout, spec)  # validates the indices
            layout_counts[scene.band_layout] += 1
            path_by_layout.setdefault(scene.band_layout, scene.path)
            if scene.tile_metadata and scene.tile_metadata.scaling == "percentile":
                has_percentile_tiles = True
    band_layouts = tuple(layout for layout, _ in layout_counts.most_common())
    if spec.bands == "all":
        spec = spec.override(_resolve_all_bands([path_by_layout[layout] for layout in band_layouts], spec))
        band_layouts = band_layouts[:1]  # the indices are this layout's, and the others are matched by name
    return ModelCard(
        detector=detector,
        classes=train.classes,
        resolution_m=float(np.median(resolutions)) if resolutions else None,
        bands=spec.bands,
        alpha=spec.alpha,
        band_layouts=() if has_percentile_tiles else band_layouts,
        scaling="percentile" if has_percentile_tiles else "robust",
        **measure_objects(train.instances),
    )


def _resolve_all_bands(paths: Sequence[str], spec: InputSpec) -> tuple[int, ...]:
    """Return the indices that `all` selects in the first of `paths`. The others must have as many."""
    selections = []
    for path in paths:
        with Scene(path, input_spec=spec) as scene:
            selections.append(scene.radiometry.bands)
        if count_channels(selections[-1]) != count_channels(selections[0]):
            raise InputError(
                f"--bands all selects {len(selections[0])} bands of {paths[0]} and {len(selections[-1])} of "
                f"{path}. Give --bands the indices that every scene has."
            )
    return selections[0]


def apply_data_bands(
    card: ModelCard, train: Dataset, data: Artifact, bands: BandSelection | None = None
) -> ModelCard:
    """Return a base model's `card` with `bands`, else with those that --bands selected for `data`, if any.

    A model with `percentile` scaling ignores the bands of `data`.
    """
    if not bands and (card.scaling == "percentile" or not data.manifest.settings.get("bands")):
        return card
    return copy_bands(create_card(train, card.detector, data, bands), card)


def copy_bands(source: ModelCard, card: ModelCard) -> ModelCard:
    """Return `card` with the bands of `source`."""
    return card.model_copy(update={"bands": source.bands, "band_layouts": source.band_layouts})


def inherit_extra_bands(card: ModelCard, source: ModelCard | None) -> ModelCard:
    """Return `card` with the bands of the model `source`, if that has over three and `card` selects none."""
    return copy_bands(source, card) if source and source.channel_count > 3 and not card.bands else card


def measure_objects(instances: Instances) -> dict[str, Any]:
    """Return the fields of a model card that give the size of `instances`."""
    sizes = compute_sizes(instances.boxes)[~instances.ignore]
    return {"object_px": float(np.median(np.sqrt(sizes.prod(1)))), "largest_px": float(sizes.max())}
