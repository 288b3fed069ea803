"""Writing the files of a `model` artifact: its card, weights, losses and shots."""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path

from fsodkit.artifacts.schemas.model_card import CARD_FILE, ModelCard, read_card
from fsodkit.artifacts.schemas.shots import StoredShot, write_shots
from fsodkit.artifacts.store import Artifact
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.detector.serialization import write_weights
from fsodkit.inference.model_loader import WEIGHTS, get_weights_name
from fsodkit.training.images import Shot
from fsodkit.training.loop import History

_SHOT_MARGIN_PX = 128


def write_model(
    directory: Path,
    detector: Detector | DenseDetector,
    card: ModelCard,
    history: History,
    shots: Sequence[Shot] = (),
) -> None:
    """Write a model into `directory`. Each of `shots` is stored with 128 px of its surroundings."""
    write_weights(detector, directory / WEIGHTS)
    _write_card(directory, card)
    if history:
        with (directory / "losses.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["step", *history[0]])
            for step, losses in enumerate(history, 1):
                writer.writerow([step, *(f"{value:.4g}" for value in losses.values())])
    if shots:
        crops = (shot.crop(_SHOT_MARGIN_PX) for shot in shots)
        write_shots(
            directory, (StoredShot(crop.image.read(), crop.image.instances, crop.id) for crop in crops)
        )


def prepend_groups(
    directory: Path, source: Artifact | None, group_count: int, learned_from_test: bool
) -> ModelCard:
    """Put the first `group_count` class groups of `source` ahead of the model in `directory`, unchanged.

    Returns:
        The card of the result, which has `learned_from_test`.
    """
    latest = ModelCard.model_validate_json((directory / CARD_FILE).read_bytes())
    groups = []
    if source:
        source_groups = read_card(source).list_groups()
        for index, group in enumerate(source_groups[:group_count]):
            source_path = source.file(get_weights_name(index, len(source_groups)))
            shutil.copyfile(source_path, directory / get_weights_name(index, group_count + 1))
            groups.append(group)
    card = ModelCard.from_groups(
        [*groups, latest.model_copy(update={"learned_from_test": learned_from_test})]
    )
    _write_card(directory, card)
    return card


def _write_card(directory: Path, card: ModelCard) -> None:
    (directory / CARD_FILE).write_text(card.model_dump_json(indent=1), encoding="utf-8")
