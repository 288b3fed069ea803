"""The dense head: a centre heatmap for each class, a box and an oriented box at every cell."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsodkit.detector.box_coder import decode_boxes
from fsodkit.detector.dense.projection import CELL_PX
from fsodkit.detector.oriented_box_coder import ORIENTED_DELTA_COUNT

OUTPUT_PX = 4
"""The stride of the output. Each input cell predicts for 2 × 2 cells, which separates narrow neighbours."""

_UPSAMPLING = CELL_PX // OUTPUT_PX
_WIDTH = 48
_LEVEL_COUNT = 3
_CONTEXT_WEIGHT = 0.5
_ANCHOR_PX = 32
_PRIOR_LOGIT = -4


class DenseOutput(NamedTuple):
    """The predictions for B images of H × W cells."""

    logits: Tensor
    """(B, H, W, classes), highest at the centre of an object."""
    deltas: Tensor
    """(B, H, W, 4) of the box, relative to a square around the cell."""
    oriented_deltas: Tensor
    """(B, H, W, 7), as in `oriented_box_coder`."""

    def decode_boxes(self, cells: tuple[Tensor, ...]) -> Tensor:
        """Return the (..., 4) boxes, in pixels, at the image indices, rows and columns `cells`."""
        centres = (torch.stack([cells[2], cells[1]], -1) + 0.5) * OUTPUT_PX
        anchors = torch.cat([centres - _ANCHOR_PX / 2, centres + _ANCHOR_PX / 2], -1)
        return decode_boxes(self.deltas[cells], anchors)


def compute_cell_centres(height: int, width: int, device: torch.device) -> Tensor:
    """Return the (`height`, `width`, 2) centres of a map's cells, as x and y in pixels."""
    xs, ys = ((torch.arange(count, device=device) + 0.5) * OUTPUT_PX for count in (width, height))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2)


class _ResidualBlock(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(_WIDTH, _WIDTH, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(functional.relu(input))


class DenseHead(nn.Module):
    """A small U-Net on a map of `in_width` channels. Its coarse levels see the ends of long objects."""

    def __init__(self, in_width: int, class_count: int) -> None:
        super().__init__()
        self.output_widths = [class_count, 4, ORIENTED_DELTA_COUNT]
        self.input = nn.Linear(in_width, _WIDTH)
        self.down_blocks = nn.ModuleList(_ResidualBlock() for _ in range(_LEVEL_COUNT))
        self.up_blocks = nn.ModuleList(_ResidualBlock() for _ in range(_LEVEL_COUNT))
        self.output = nn.Linear(_WIDTH, _UPSAMPLING**2 * sum(self.output_widths))
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias.view(_UPSAMPLING**2, -1)[:, :class_count], _PRIOR_LOGIT)

    def forward(self, features: Tensor) -> DenseOutput:
        """Return the predictions for the (B, `in_width`, H, W) map `features`."""
        hidden = self.input(features.movedim(1, -1)).movedim(-1, 1)
        levels: list[Tensor] = []
        for block in self.down_blocks:
            hidden = block(functional.avg_pool2d(hidden, 2) if levels else hidden)
            levels.append(hidden)
        hidden = self.up_blocks[0](levels.pop())
        for block in list(self.up_blocks)[1:]:
            level = levels.pop()
            hidden = block(
                level + _CONTEXT_WEIGHT * functional.interpolate(hidden, level.shape[2:], mode="bilinear")
            )
        outputs = self.output(functional.relu(hidden).movedim(1, -1)).float()
        outputs = outputs.unflatten(3, (_UPSAMPLING, _UPSAMPLING, -1)).transpose(2, 3)
        return DenseOutput(*outputs.flatten(3, 4).flatten(1, 2).split(self.output_widths, -1))
