"""torchvision's Faster R-CNN R50-FPN, in its configuration for pretrained weights."""

from typing import Any

import torch
from safetensors.torch import load_file
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_stock_r50_fpn(weights: str, classes: int, size_px: int, **options: Any) -> FasterRCNN:
    """Return the model, with frozen norms, stem and first stage. Images of `size_px` are not resized."""
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    backbone.body.load_state_dict({k: v for k, v in load_file(weights).items() if not k.startswith("fc.")})
    return FasterRCNN(backbone, classes + 1, min_size=size_px, max_size=size_px, **options).to(DEVICE)
