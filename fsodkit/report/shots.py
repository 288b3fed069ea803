"""Galleries of the shots that a model stores."""

import numpy as np
from PIL import Image

from fsodkit.artifacts.schemas.common import report_corruption
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.shots import SHOT_INDEX, read_shots
from fsodkit.artifacts.store import Artifact
from fsodkit.report.crops import Crop, Gallery, build_crop, select_round_robin
from fsodkit.structures.instances import Instances

MAX_NOVEL_CROPS = 96
MAX_BASE_CROPS = 36


def build_shot_galleries(model: Artifact) -> dict[str, Gallery]:
    """Return the galleries of the novel and the base shots of `model`; none for a base model."""
    if SHOT_INDEX not in model.manifest.files:
        return {}
    card = read_card(model).latest_group
    shots = read_shots(model)
    objects = Instances.concatenate([shot.instances[shot.instances.ids == shot.id][:1] for shot in shots])
    is_novel_class = np.isin(card.classes, card.novel)

    def build_shot_crop(index: int) -> Crop:
        image = Image.fromarray(shots[index].pixels[..., :3])
        return build_crop(
            lambda window, size: np.array(image.resize(size, Image.Resampling.BILINEAR, window)),
            image.size,
            {"truth": objects.boxes[index]},
            card.classes[objects.labels[index]],
            "",
            f"object {objects.ids[index]}",
        )

    def build_gallery(is_novel: bool, max_count: int) -> Gallery:
        rows = np.flatnonzero(is_novel_class[objects.labels] == is_novel)
        shown = rows[select_round_robin(objects.labels[rows], is_novel_class, max_count)]
        return Gallery(total=len(rows), chips=[build_shot_crop(index) for index in shown.tolist()])

    with report_corruption(model.path / "shots", "finetune"):
        return {
            "novel_shots": build_gallery(True, MAX_NOVEL_CROPS),
            "base_shots": build_gallery(False, MAX_BASE_CROPS),
        }
