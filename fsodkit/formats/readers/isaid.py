"""iSAID's masks: an instance mask with one colour per object, and a semantic mask with one per class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import RawAnnotation, RawDataset, RawImage, ReadOptions
from fsodkit.scenes.files import INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX
lazy from fsodkit.formats.readers.segmentation import MAX_MASK_PX, polygonize_mask
lazy from fsodkit.progress import track
lazy from fsodkit.scenes.opening import open_raster, report_read_errors

COLOURS = {
    "ship": (0, 0, 63),
    "storage_tank": (0, 63, 63),
    "baseball_diamond": (0, 63, 0),
    "tennis_court": (0, 63, 127),
    "basketball_court": (0, 63, 191),
    "Ground_Track_Field": (0, 63, 255),
    "Bridge": (0, 127, 63),
    "Large_Vehicle": (0, 127, 127),
    "Small_Vehicle": (0, 0, 127),
    "Helicopter": (0, 0, 191),
    "Swimming_pool": (0, 0, 255),
    "Roundabout": (0, 191, 127),
    "Soccer_ball_field": (0, 127, 191),
    "plane": (0, 127, 255),
    "Harbor": (0, 100, 155),
}
_CLASS_BY_COLOUR = {red + (green << 8) + (blue << 16): name for name, (red, green, blue) in COLOURS.items()}


def find_semantic_mask(id_mask: Path) -> Path:
    """Return the semantic mask's path: next to `id_mask`, else in `Semantic_masks` for `Instance_masks`."""
    sibling = id_mask.with_name(id_mask.name.replace(INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX))
    return sibling if sibling.exists() else Path(str(sibling).replace("Instance_masks", "Semantic_masks"))


def select_json_files(files: list[Path]) -> list[Path]:
    """Return iSAID's labelled COCO files among `files`: the largest of each split except `test`."""
    by_size = sorted(
        (file for file in files if file.name.startswith("iSAID_")), key=lambda file: file.stat().st_size
    )
    return sorted({file.stem.split("_")[1]: file for file in by_size if "test" not in file.stem}.values())


def select_format(files_by_format: Mapping[str, list[Path]]) -> str | None:
    """Return the preferred format if these are iSAID's files: its JSON, else its masks, not DOTA's text."""
    if select_json_files(files_by_format.get("coco", [])):
        return "coco"
    return "isaid" if files_by_format.keys() == {"isaid", "dota"} else None


def read_annotations(files: Sequence[Path], options: ReadOptions) -> RawDataset:
    """Read iSAID instance masks. An instance's class is its most frequent colour in the semantic mask."""
    raw = RawDataset("instance", classes=list(COLOURS))
    for file in track(files, "Reading masks"):
        if not file.name.endswith(INSTANCE_MASK_SUFFIX) or not find_semantic_mask(file).is_file():
            raise InputError(
                f"{file} must be one of a pair: NAME{INSTANCE_MASK_SUFFIX} and NAME_instance_color_RGB.png."
            )
        ids = _read_packed_rgb(file)
        colours = _read_packed_rgb(find_semantic_mask(file))
        if ids.shape != colours.shape:
            raise InputError(f"{file} and {find_semantic_mask(file)} differ in size. Download them again.")
        image_index = raw.add_image(
            RawImage(str(file).removesuffix(INSTANCE_MASK_SUFFIX), file, ids.shape[1], ids.shape[0])
        )
        pixels = np.flatnonzero(ids)
        pixels = pixels[np.argsort(ids.flat[pixels], kind="stable")]
        instance_ids, starts = np.unique(ids.flat[pixels], return_index=True)
        for instance_id, instance_pixels in zip(
            instance_ids.tolist(), np.split(pixels, starts)[1:], strict=True
        ):
            instance_colours, counts = np.unique(colours.flat[instance_pixels], return_counts=True)
            class_votes = [
                (count, _CLASS_BY_COLOUR[colour])
                for colour, count in zip(instance_colours.tolist(), counts, strict=True)
                if colour in _CLASS_BY_COLOUR
            ]
            if not class_votes:
                raw.warnings.add(
                    "labels dropped for having no class", 1, [f"{file.name}, instance {instance_id}"]
                )
                continue
            ys, xs = np.divmod(instance_pixels, ids.shape[1])
            box = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
            x0, y0, x1, y1 = box
            polygon = (
                polygonize_mask(ids[y0:y1, x0:x1] == instance_id, x0, y0) if options.with_polygons else None
            )
            raw.annotations.append(
                RawAnnotation(
                    image_index,
                    max(class_votes)[1],
                    box,
                    instance_id,
                    area_px=len(instance_pixels),
                    polygon=polygon,
                )
            )
    return raw


def _read_packed_rgb(file: Path) -> NDArray[np.uint32]:
    """Return the mask as (H, W) values of red + 256 * green + 65536 * blue."""
    with open_raster(str(file)) as raster, report_read_errors(str(file)):
        if raster.count < 3 or raster.dtypes[0] != "uint8" or raster.width * raster.height > MAX_MASK_PX:
            raise InputError(f"{file} is not an 8-bit RGB mask of up to a gigapixel. Use the original file.")
        pixels = np.zeros((4, *raster.shape), np.uint8)
        raster.read((1, 2, 3), out=pixels[:3])
    return np.ascontiguousarray(pixels.transpose(1, 2, 0)).view("<u4")[..., 0]
