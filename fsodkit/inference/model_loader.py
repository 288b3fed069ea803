"""From a `model` artifact to a detector that is ready to run. It needs no network."""

from collections.abc import Mapping, Sequence

from fsodkit.artifacts.schemas.model_card import ModelCard, read_card
from fsodkit.artifacts.store import Artifact
from fsodkit.process import pause_garbage_collection
from fsodkit.settings.predict import DEFAULT_WINDOW_PX, ScanSettings
from fsodkit.structures.prediction import Runner
lazy from fsodkit.detector.backbone import Backbone
lazy from fsodkit.detector.dense.model import DenseDetector
lazy from fsodkit.detector.grouped import ClassGroup, GroupedDetector
lazy from fsodkit.detector.model import Detector, build_detector
lazy from fsodkit.detector.postprocess import compute_odds_factor
lazy from fsodkit.detector.quantization import quantize_for_runtime
lazy from fsodkit.detector.runner import build_runner
lazy from fsodkit.detector.serialization import load_weights
lazy from fsodkit.runtime.device import Runtime
lazy from fsodkit.runtime.initialization import SkipRandomInitialization

WEIGHTS = "weights.safetensors"


def get_weights_name(group_index: int, group_count: int) -> str:
    """Return the name of the weights file of one of a model's `group_count` class groups."""
    index = range(group_count)[group_index]
    return WEIGHTS if index == group_count - 1 else f"weights-{index + 1}.safetensors"


@pause_garbage_collection()  # this is where torch is imported
def load_detector(model: Artifact, group_index: int = -1) -> Detector | DenseDetector:
    """Return the detector of one class group of `model`, by default the latest, on the CPU."""
    groups = read_card(model).list_groups()
    card = groups[group_index]
    if not card.dense:
        return load_two_stage_detector(model, group_index)
    backbone = Backbone(card.detector.backbone, False)
    detector = DenseDetector(card.detector, backbone, len(card.classes), card.channel_count)
    load_weights(detector, model.file(get_weights_name(group_index, len(groups))))
    return detector


def load_two_stage_detector(model: Artifact, group_index: int = -1) -> Detector:
    """Return `load_detector` of a class group that is not `dense`."""
    groups = read_card(model).list_groups()
    card = groups[group_index]
    detector = build_detector(
        card.detector,
        len(card.classes) - len(card.novel),
        len(card.novel),
        channel_count=card.channel_count,
        base_branch=card.base_heads,
        discriminant=card.second_opinion,
    )
    load_weights(detector, model.file(get_weights_name(group_index, len(groups))))
    return detector


def combine_detectors(
    card: ModelCard, detectors: Mapping[int, Detector | DenseDetector]
) -> Detector | DenseDetector | GroupedDetector:
    """Return one detector with the labels and threshold of `card`, from `detectors` by group index."""
    if detectors.keys() == {0}:
        return detectors[0]
    groups = []
    for index, detector in detectors.items():
        group = card.list_groups()[index]
        first_class = card.get_group_classes(index)[0]
        first_label = group.classes.index(first_class)
        odds_factor = compute_odds_factor(group.min_score, card.min_score)
        groups.append(
            ClassGroup(detector, first_label, card.classes.index(first_class) - first_label, odds_factor)
        )
    return GroupedDetector(groups)


@pause_garbage_collection()
def load_runner(model: Artifact, device: str, settings: ScanSettings, group_indices: Sequence[int]) -> Runner:
    """Return the runner of these class groups of `model`, for the window size and precision of `settings`."""
    with SkipRandomInitialization():
        detectors = {index: load_detector(model, index) for index in group_indices}
    detector = combine_detectors(read_card(model), detectors)
    return create_runner(detector, Runtime.select(device, settings.precision), settings)


def create_runner(
    detector: Detector | DenseDetector | GroupedDetector, runtime: Runtime, settings: ScanSettings
) -> Runner:
    """Return the runner of `detector`, or of a quantized copy where the precision of `settings` allows."""
    detector = quantize_for_runtime(detector, runtime, settings.precision)
    return build_runner(detector, runtime, settings.window or DEFAULT_WINDOW_PX)
