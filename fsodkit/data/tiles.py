"""Filling a `tiles` artifact: the images, their annotations, the map index and the contact sheet."""

import logging
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.tiles import IMAGES_DIRECTORY, write_annotations
from fsodkit.errors import InputError, format_list
from fsodkit.progress import track
from fsodkit.report.contact_sheet import write_contact_sheet
from fsodkit.scenes.clipping import CLIPPED, IGNORED, TOO_THIN, clip_to_windows
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.radiometry import Radiometry
from fsodkit.scenes.tiling import TileResult, count_windows, write_tiles
from fsodkit.settings.tile import TileSettings
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
lazy from fsodkit.scenes.tile_index import write_tile_index  # loads a second GDAL

log = logging.getLogger(__name__)

INDEX_FILE, CONTACT_SHEET_FILE = "index.gpkg", "contact_sheet.jpg"

_SKIPPED = "tiles skipped as all nodata"
_INFO_REASONS = {CLIPPED, IGNORED, TOO_THIN, _SKIPPED}


def write_tiles_artifact(
    scenes: Dataset, settings: TileSettings, input_spec: InputSpec, staging: StagingDirectory
) -> dict[str, Any]:
    """Write the tiles and return the summary. Tiles go to the scratch directory first, for resuming."""
    windows = count_windows(scenes.images, settings)
    scratch_directory = staging.scratch / IMAGES_DIRECTORY
    scratch_directory.mkdir(parents=True, exist_ok=True)
    result_by_scene: dict[str | None, TileResult] = {}
    written: defaultdict[str | None, list[Image]] = defaultdict(list)
    with closing(write_tiles(scenes.images, scratch_directory, settings, input_spec)) as results:
        for result in track(results, "Tiling", windows):
            result_by_scene[result.tile.scene] = result
            if result.written:
                written[result.tile.scene].append(result.tile)
    if blank := [image.path for image in scenes.images if image.id not in written]:
        problem = f"{format_list(blank)}: every pixel is nodata or transparent, so there is no tile"
        if not written:
            raise InputError(f"{problem}. Check the file's nodata value, mask and alpha band (see --alpha).")
        log.warning("%s.", problem)

    tiles, warning_counts = _label_tiles(scenes, written, settings.min_visible)
    radiometry = {
        id: result.radiometry and result.radiometry.model_dump() for id, result in result_by_scene.items()
    }
    origins = [
        {
            "id": image.id,
            "path": image.path,
            "width": image.width,
            "height": image.height,
            "radiometry": radiometry[image.id],
        }
        for image in scenes.images
    ]
    renderable = [i for i, tile in enumerate(tiles.images) if result_by_scene[tile.scene].radiometry]
    with ThreadPoolExecutor(1) as pool:
        sheet = renderable and pool.submit(
            write_contact_sheet, staging.path / CONTACT_SHEET_FILE, tiles, renderable
        )
        write_annotations(staging.path, tiles, origins)
        if georeferences := {
            id: georeference for id in written if (georeference := result_by_scene[id].georeference)
        }:
            write_tile_index(staging.path / INDEX_FILE, tiles.images, georeferences)
        if sheet:
            sheet.result()
    scratch_directory.rename(staging.path / IMAGES_DIRECTORY)

    warning_counts[_SKIPPED] = windows - len(tiles.images)
    warning_counts["tiles of complex data, which have no picture"] = len(tiles.images) - len(renderable)
    objects = tiles.instances[~tiles.instances.ignore]
    log.info("Tiles: %d; scenes: %d; boxes: %d", len(tiles.images), len(scenes.images), len(objects))
    for reason, count in (+warning_counts).items():
        log.log(
            logging.INFO if reason in _INFO_REASONS else logging.WARNING,
            "%s: %d",
            reason[0].upper() + reason[1:],
            count,
        )
    default_radiometry = Radiometry(bands=(1, 2, 3)).model_dump()
    return {
        "scenes": len(scenes.images),
        "tiles": len(tiles.images),
        "objects": len(np.unique(objects.ids)),
        "boxes": objects.count_by_class(tiles.classes),
        "ignore_regions": len(tiles.instances) - len(objects),
        "notes": dict(+warning_counts),
        "radiometry": {id: entry for id, entry in radiometry.items() if entry != default_radiometry},
    }


def _label_tiles(
    scenes: Dataset, written: dict[str | None, list[Image]], min_visible: float
) -> tuple[Dataset, Counter[str]]:
    """The tiles, scene by scene and row by row, with the pieces of the scenes' labels."""
    tiles: list[Image] = []
    parts: list[Instances] = []
    warning_counts: Counter[str] = Counter()
    for image, boxes in zip(scenes.images, scenes.instances.split_by_image(len(scenes.images)), strict=True):
        scene_tiles = sorted(written.get(image.id, []), key=lambda tile: (tile.y, tile.x))
        if len(boxes):
            windows = np.array([(t.x, t.y, t.x + t.width, t.y + t.height) for t in scene_tiles], np.int64)
            pieces, counts = clip_to_windows(boxes, windows.reshape(-1, 4), min_visible)
            parts.append(replace(pieces, image_indices=pieces.image_indices + len(tiles)))
            warning_counts += counts
        tiles += scene_tiles
    return replace(scenes, images=tuple(tiles), instances=Instances.concatenate(parts)), warning_counts
