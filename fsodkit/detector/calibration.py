"""DeFRCN's prototypical calibration block (PCB): rescoring novel detections with an ImageNet classifier."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from fsodkit.detector.backbone import Weights, create_timm_model
from fsodkit.detector.rescoring import Rescorer
from fsodkit.detector.tracing import can_skip_rows, map_chunks
from fsodkit.errors import InputError
from fsodkit.structures.instances import Instances

_MIN_SCORE = 0.05
_ROWS_PER_CHUNK = 1024


class PrototypeCalibration(Rescorer):
    """Averages each score with the cosine to its class's prototype, for the classes that have one."""

    prototypes: Tensor
    """(classes, D); zeros for a class that is not rescored."""

    def __init__(self, backbone_name: str, weights: Weights, class_count: int) -> None:
        super().__init__()
        self.net = create_timm_model(backbone_name, weights).eval().requires_grad_(False)
        if not self.net.pretrained_cfg.get("pool_size") or getattr(self.net, "output_fmt", None) == "NHWC":
            raise InputError(
                f"calibration needs a convolutional backbone, not {backbone_name}. Set calibration=false."
            )
        self.register_buffer(
            "prototypes", torch.zeros(class_count, self.net.num_classes or self.net.num_features)
        )

    def embed_boxes(self, images: Tensor, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Return the classifier's (N, D) output for each of (N, 4) `boxes` in (B, C, H, W) `images`."""
        mean = 255 * boxes.new_tensor(self.net.pretrained_cfg["mean"])[:, None, None]
        std = 255 * boxes.new_tensor(self.net.pretrained_cfg["std"])[:, None, None]
        last_map = self.net.forward_features((images[:, :3] - mean) / std).float()
        rois = torch.cat([image_indices[:, None], boxes], 1)
        pooled = roi_align(last_map, rois, 1, last_map.shape[3] / images.shape[3], aligned=True)
        return map_chunks(self.net.forward_head, pooled, chunk_size=_ROWS_PER_CHUNK).float()

    def forward(self, images: Tensor, detections: Instances[Tensor]) -> Tensor:
        has_prototype = self.prototypes.any(1)[detections.labels]
        rows = ((detections.scores > _MIN_SCORE) & has_prototype).nonzero()[:, 0]
        if can_skip_rows(rows):
            return detections.scores
        selected = detections[rows]
        features = self.embed_boxes(images, selected.boxes, selected.image_indices)
        cosines = functional.cosine_similarity(features, self.prototypes[selected.labels])
        return detections.scores.index_put((rows,), (selected.scores + cosines.clamp(min=0)) / 2)
