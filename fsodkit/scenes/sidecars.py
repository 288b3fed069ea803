"""The files beside an image that GDAL reads with it: world files, masks and metadata."""

# Paths are strings, since a `Path` for each of many thousands of files delays a reused stage.
# ruff: noqa: PTH122

import os
from functools import cache

lazy from fsodkit.scenes.opening import open_raster, report_read_errors

_AFTER_NAME = (".aux.xml", ".msk")
_AFTER_STEM = (".prj", ".tab", ".rpb", "_rpc.txt")


class SidecarFinder:
    """Finds sidecars in any letter case. It lists each directory once, so use one instance for one search."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, str]] = {}

    def find_sidecars(self, path: str) -> list[str]:
        """The existing sidecars of the image at `path`, except a `.prj` that is not read."""
        directory, name = os.path.split(path)
        if directory not in self._listings:
            self._listings[directory] = {e.name.lower(): e.path for e in os.scandir(directory or ".")}
        listing = self._listings[directory]
        stem, suffix = os.path.splitext(name.lower())
        sidecars = [listing[stem + end] for end in _get_sidecar_suffixes(suffix) if stem + end in listing]
        if prj_path := listing.get(stem + ".prj"):
            # A world file with a `.prj` is common enough that opening each such image would be slow.
            has_world_file = any(stem + end in listing for end in _get_world_file_suffixes(suffix))
            if (not has_world_file or stem + ".shp" in listing) and not _needs_external_crs(path):
                sidecars.remove(prj_path)
        return sidecars


def _needs_external_crs(path: str) -> bool:
    """Whether the raster has a geotransform and no CRS, the only case in which its `.prj` is read."""
    with open_raster(path) as raster, report_read_errors(path):
        return not raster.crs and not raster.transform.is_identity


@cache
def _get_sidecar_suffixes(image_suffix: str) -> tuple[str, ...]:
    """What follows the stem in the names of the sidecars of an image with `image_suffix`."""
    after_name = (image_suffix + end for end in _AFTER_NAME)
    generic_world_file, *world_files = _get_world_file_suffixes(image_suffix)
    return (*after_name, generic_world_file, *_AFTER_STEM, *world_files)


def _get_world_file_suffixes(image_suffix: str) -> tuple[str, ...]:
    return (".wld", f"{image_suffix[:2]}{image_suffix[-1:]}w", f"{image_suffix}w")
