"""Masks from box or point prompts, with SAM 2.1.

The encoder runs only on crops around the prompts, and the decoder only on the tokens around each prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy from transformers import Sam2Config, Sam2Model
lazy from transformers.utils import logging as transformers_logging

from fsodkit.detector.crop_packing import CANVAS_PX, Canvas, pack_crops, plan_crops
from fsodkit.errors import InputError
from fsodkit.runtime.device import Runtime
from fsodkit.settings.geometry import DEFAULT_SEGMENTER
from fsodkit.structures.boxes import OUTWARD, Floats, Ints, Window, compute_centres, compute_sizes
from fsodkit.structures.sample import FILL_VALUE, Pixels

_TOKEN_PX = 16
_WINDOW_TOKENS = 12
_LOGIT_PX = 4
_CACHED_IMAGE_COUNT = 16
_DECODER_BATCH_SIZE = 32
_MEAN = (123.675, 116.28, 103.53)
_STD = (58.395, 57.12, 57.375)
_BACKGROUND_LOGIT = -10
_CONFIDENT_LOGIT = 4
_MAX_BOX_GROWTH = 0.1
"""On each side of a box that its first mask fills, as a fraction of the box's size."""
_WHOLE_OBJECT_MASKS = [0, 2, 3]
"""The decoder's single mask and two of its three candidates. The other is usually a part of the object."""
_MIN_STRETCHED_RANGE = 32


@dataclass(frozen=True)
class ImageSource:
    """Images that are read on demand, roughly in the order of their indices."""

    sizes: Ints
    """(M, 2) widths and heights in pixels."""
    read: Callable[[int, Window, tuple[int, int]], Pixels]
    """Takes an image index, a window inside that image and an output width and height. Returns RGB pixels."""

    @classmethod
    def from_arrays(cls, images: Sequence[Pixels]) -> Self:
        """Return a source of (H, W, C) `images`, of which the first three channels are read."""
        sizes = np.array([image.shape[1::-1] for image in images], np.int64)
        return cls.from_loader(sizes, images.__getitem__)

    @classmethod
    def from_loader(cls, sizes: Ints, load_image: Callable[[int], Pixels]) -> Self:
        """Return `from_arrays` of the images that `load_image` gives by index. Only the latest are kept."""
        load_cached_image = lru_cache(_CACHED_IMAGE_COUNT)(load_image)

        def read(index: int, window: Window, size: tuple[int, int]) -> Pixels:
            x0, y0, x1, y1 = window
            crop = torch.tensor(load_cached_image(index)[None, y0:y1, x0:x1, :3]).permute(0, 3, 1, 2)
            resized = torch.nn.functional.interpolate(crop, size[::-1], mode="bilinear", antialias=True)
            return resized[0].permute(1, 2, 0).numpy()

        return cls(sizes, read)


@dataclass(frozen=True)
class Masks:
    """K candidate masks for each of N prompts."""

    prompt_indices: Ints
    """(N,) the prompt that each row answers."""
    logits: NDArray[np.float32]
    """(N, K, S, S) positive inside the mask. Interpolate them bilinearly for its boundary."""
    windows: Floats
    """(N, 4) the box that each row of `logits` covers, in image pixels. It may extend beyond the image."""
    predicted_iou: NDArray[np.float32]
    """(N, K) the model's estimate of each mask's IoU with its object."""

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return the rows of one or more `batches`, in prompt order."""
        columns = [np.concatenate(parts) for parts in zip(*(vars(b).values() for b in batches), strict=True)]
        order = np.argsort(columns[0])
        return cls(*(column[order] for column in columns))


class Segmenter:
    """SAM 2.1 on the device of `runtime`.

    Args:
        runtime: The device and precision.
        weights: A Hugging Face model name, which is downloaded on first use; a directory with that model's
            `config.json` and `model.safetensors`; or the tiny model's safetensors file alone.
    """

    def __init__(self, runtime: Runtime, weights: str = DEFAULT_SEGMENTER) -> None:
        self.runtime = runtime
        self.model = _load_model(weights).to(runtime.device).requires_grad_(False)
        self.model.mask_decoder._dynamic_multimask_via_stability = _average_masks
        # Each window is decoded as if it were the centre of a full-size input.
        positions = self.model.get_image_wide_positional_embeddings()
        start = (positions.shape[-1] - _WINDOW_TOKENS) // 2
        self._positions = positions[..., start : start + _WINDOW_TOKENS, start : start + _WINDOW_TOKENS]
        self._prompt_offset_px = start * _TOKEN_PX

    def segment_boxes(self, images: ImageSource, boxes: Floats, image_indices: Ints) -> Iterator[Masks]:
        """Yield batches with one mask (K = 1) for each of the (N, 4) `boxes`, in no particular order.

        Each box is in the pixels of the image that the (N,) `image_indices` give, and overlaps it.
        It is decoded twice: the first mask gives the second pass its prompts.
        """
        return self._segment(images, boxes, image_indices, is_point=False)

    def segment_points(
        self, images: ImageSource, points: Floats, image_indices: Ints, object_px: float | Floats
    ) -> Iterator[Masks]:
        """Yield batches with three candidate masks (K = 3) for each of the (N, 2) `points`, as x and y.

        `object_px`, a scalar or (N,), is the expected longer side of an object. It sets the scale, and a mask
        may be cut off beyond 1.6 times that size.
        """
        radii = np.reshape(object_px, (-1, 1)) / 2
        return self._segment(
            images, np.hstack([points - radii, points + radii]), image_indices, is_point=True
        )

    def _segment(
        self, images: ImageSource, boxes: Floats, image_indices: Ints, is_point: bool
    ) -> Iterator[Masks]:
        for canvas in pack_crops(plan_crops(boxes, image_indices, images.sizes)):
            features = self._encode(images, canvas, with_stretch=not is_point)
            counts = [len(crop.prompt_indices) for crop, _, _ in canvas]
            indices = np.concatenate([crop.prompt_indices for crop, _, _ in canvas])
            extents = np.repeat([(x, y, x + c.size[0], y + c.size[1]) for c, x, y in canvas], counts, 0)
            scales = np.tile(np.repeat([crop.scale for crop, _, _ in canvas], counts, 0), 2)
            offsets = extents - np.repeat([crop.window for crop, _, _ in canvas], counts, 0) * scales
            canvas_boxes = boxes[indices] * scales + offsets
            for start in range(0, len(indices), _DECODER_BATCH_SIZE):
                rows = slice(start, start + _DECODER_BATCH_SIZE)
                logits, windows, predicted_iou = self._decode(features, canvas_boxes[rows], is_point)
                logits = _suppress_outside(logits, windows, extents[rows])
                yield Masks(indices[rows], logits, (windows - offsets[rows]) / scales[rows], predicted_iou)

    @torch.no_grad()
    def _encode(self, images: ImageSource, canvas: Canvas, with_stretch: bool) -> list[Tensor]:
        """Return the (D, H, W) feature maps of `canvas` at strides 4, 8 and 16."""
        pixels = np.full((1, CANVAS_PX, CANVAS_PX, 3), FILL_VALUE, np.float32)
        for crop, x, y in canvas:
            width, height = crop.size
            crop_pixels = images.read(crop.image_index, crop.window, crop.size)
            pixels[0, y : y + height, x : x + width] = (
                _stretch_contrast(crop_pixels) if with_stretch else crop_pixels
            )
        normalized = torch.as_tensor((pixels - _MEAN) / _STD, dtype=torch.float32, device=self.runtime.device)
        with self.runtime.autocast():
            fine, middle, coarse = self.model.vision_encoder(normalized.permute(0, 3, 1, 2)).fpn_hidden_states
            fine = self.model.mask_decoder.conv_s0(fine)
            middle = self.model.mask_decoder.conv_s1(middle)
        return [fine[0], middle[0], coarse[0] + self.model.no_memory_embedding.view(-1, 1, 1)]

    @torch.no_grad()
    def _decode(
        self, features: list[Tensor], boxes: Floats, is_point: bool
    ) -> tuple[NDArray[np.float32], Floats, NDArray[np.float32]]:
        """Return the logits, their (N, 4) canvas windows and the predicted IoU for (N, 4) canvas `boxes`."""
        centres = compute_centres(boxes)
        max_origin = CANVAS_PX // _TOKEN_PX - _WINDOW_TOKENS
        origins = (centres / _TOKEN_PX - _WINDOW_TOKENS / 2).round().clip(0, max_origin).astype(int)
        window_features = [
            torch.stack([maps[:, y : y + size, x : x + size] for x, y in (origins * factor).tolist()])
            for maps, factor in zip(features, (4, 2, 1), strict=True)
            for size in [_WINDOW_TOKENS * factor]
        ]
        windows = np.hstack([origins, origins + _WINDOW_TOKENS]) * float(_TOKEN_PX)
        if is_point:
            logits, predicted_iou = self._run_decoder(window_features, None, centres - windows[:, :2])
        else:
            boxes = boxes - np.tile(windows[:, :2], 2)
            logits, _ = self._run_decoder(window_features, boxes, None)
            logits, predicted_iou = self._run_decoder(window_features, *refine_prompts(logits[:, 0], boxes))
        return logits, windows, predicted_iou

    def _run_decoder(
        self, window_features: list[Tensor], boxes: Floats | None, points: Floats | None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the (N, K, S, S) logits and the (N, K) predicted IoU. K is 1 with `boxes`, else 3.

        The (N, 4) `boxes` and the (N, 2) foreground `points` are in the pixels of their windows.
        """
        fine, middle, coarse = window_features

        def convert_prompts(coordinates: Floats) -> Tensor:
            # The prompt encoder takes pixel indices, and adds half a pixel.
            shifted = coordinates[:, None] + self._prompt_offset_px - 0.5
            return torch.as_tensor(shifted, dtype=torch.float32, device=self.runtime.device)

        sparse, dense = self.model.prompt_encoder(
            input_points=None if points is None else convert_prompts(points[:, None]),
            input_labels=coarse.new_ones((len(coarse), 1, 1), dtype=torch.long),
            input_boxes=None if boxes is None else convert_prompts(boxes),
            input_masks=None,
        )
        with self.runtime.autocast():
            logits, predicted_iou, _, _ = self.model.mask_decoder(
                image_embeddings=coarse,
                image_positional_embeddings=self._positions,
                sparse_prompt_embeddings=sparse,
                dense_prompt_embeddings=dense[:, :, :1, :1],
                multimask_output=boxes is None,
                high_resolution_features=[fine, middle],
            )
        return logits[:, 0].float().cpu().numpy(), predicted_iou[:, 0].float().cpu().numpy()


def refine_prompts(logits: NDArray[np.float32], boxes: Floats) -> tuple[Floats, Floats]:
    """Return (N, 4) boxes and (N, 2) foreground points from the (N, S, S) `logits` of the (N, 4) `boxes`.

    A point is the confident cell nearest its box's centre, and excludes shadows and adjacent objects from the
    mask. A box grows with the fraction that its mask fills, since a full box may be cutting off its object.
    Coordinates are in the pixels of the window that `logits` cover.
    """
    cell_centres = (np.arange(logits.shape[-1]) + 0.5) * _LOGIT_PX
    sizes = compute_sizes(boxes)
    offsets = (cell_centres - compute_centres(boxes)[..., None]) / (sizes[..., None] / 2).clip(_LOGIT_PX)
    x = offsets[:, 0, None, :]
    y = offsets[:, 1, :, None]
    priorities = np.minimum(logits / _CONFIDENT_LOGIT, 1) - x**2 - y**2
    rows, columns = np.divmod(priorities.reshape(len(logits), -1).argmax(1), logits.shape[-1])
    fills = np.mean(logits > 0, axis=(1, 2), where=np.maximum(abs(x), abs(y)) <= 1)
    margins = _MAX_BOX_GROWTH * fills[:, None] ** 2 * sizes
    return boxes + OUTWARD * np.tile(margins, 2), cell_centres[np.column_stack([columns, rows])]


def _average_masks(logits: Tensor, predicted_iou: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce (N, 1, 4, S, S) `logits` and (N, 1, 4) `predicted_iou` to one mask for each prompt.

    This replaces the decoder's choice of one of the four, which is less accurate.
    """
    return (
        logits[:, :, _WHOLE_OBJECT_MASKS].mean(2, keepdim=True),
        predicted_iou[:, :, _WHOLE_OBJECT_MASKS].mean(2, keepdim=True),
    )


def _stretch_contrast(pixels: Pixels) -> Floats:
    """Return (H, W, 3) `pixels` with their 1st and 99th percentiles at 0 and 255, for haze and shade."""
    low, high = np.percentile(pixels, (1, 99))
    stretched: Floats = (pixels - low) * 255 / max(high - low, _MIN_STRETCHED_RANGE)
    return stretched.clip(0, 255)


def _suppress_outside(logits: NDArray[np.float32], windows: Floats, extents: Ints) -> NDArray[np.float32]:
    """Return (N, K, S, S) `logits` as background outside their crops' (N, 4) `extents` on the canvas."""
    centres = windows[:, :2, None] + (np.arange(logits.shape[-1]) + 0.5) * _LOGIT_PX
    inside = (centres >= extents[:, :2, None]) & (centres <= extents[:, 2:, None])
    return np.where(inside[:, None, 1, :, None] & inside[:, None, 0, None, :], logits, _BACKGROUND_LOGIT)


def _load_model(weights: str) -> Any:
    transformers_logging.set_verbosity_error()  # the published checkpoint also holds the video model's parts
    transformers_logging.disable_progress_bar()
    path = Path(weights).expanduser()
    model_class: Any = Sam2Model
    options = {"config": Sam2Config()} if path.is_file() else {}
    try:
        model, report = model_class.from_pretrained(
            str(path) if path.exists() else weights, use_safetensors=True, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise ValueError(f"{len(report['missing_keys'])} weights are missing")
    except Exception as error:  # transformers passes on whatever its hub client or file loader raises
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The segmenter {weights} could not be loaded ({cause}). Check the name and the connection, or "
            f"fetch model.safetensors from huggingface.co/{DEFAULT_SEGMENTER} elsewhere and give that file "
            "as --segmenter."
        ) from error
    return model
