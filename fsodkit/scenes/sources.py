"""From the files, directories and URLs that a user names to scenes with unique ids."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from fsodkit.credentials import register_credentials
from fsodkit.errors import InputError, format_list
from fsodkit.scenes.files import (
    IMAGE_SUFFIXES,
    INSTANCE_MASK_SUFFIX,
    SELF_CONTAINED_SUFFIXES,
    SEMANTIC_MASK_SUFFIX,
    is_image,
    is_url,
    list_input_files,
    resolve_existing_path,
)
from fsodkit.scenes.opening import create_gdal_env, open_raster, report_read_errors
from fsodkit.scenes.remote import clear_remote_cache
from fsodkit.scenes.sidecars import SidecarFinder
from fsodkit.structures.dataset import Image

log = logging.getLogger(__name__)

_SUBDATASET = re.compile(r'\w{2,}:(?:\w{2,}:)?(?:"(?P<quoted>[^"]+)"|(?P<plain>(?:[A-Za-z]:)?[^:]+))')
"""The file in a GDAL subdataset name, such as `NETCDF:"a.nc":band` or `GPKG:a.gpkg:table`."""
_MAX_ID_BYTES = 180  # leaves room for a tile's offsets and suffixes in a file name


def find_scenes(sources: str | os.PathLike[str] | Iterable[str | Path]) -> tuple[Image, ...]:
    """Each image once, in the order given; a directory's images, at any depth, in order of name."""
    paths = resolve_scene_paths(sources)
    images, turned = [], []
    with create_gdal_env():
        for path, name in zip(paths, _unique_ids(paths), strict=True):
            with open_raster(path) as raster, report_read_errors(path):
                images.append(Image(name, path, raster.width, raster.height))
                orientation = raster.driver == "JPEG" and raster.get_tag_item("EXIF_Orientation")
                if orientation and orientation not in ("0", "1"):
                    turned.append(path)
    if turned:
        log.warning(
            "%s: EXIF rotation is not applied. Labels and detections refer to the pixels as stored; "
            "if labels were drawn on the turned picture, save the image turned.",
            format_list(turned),
        )
    return tuple(images)


def resolve_scene_paths(sources: str | os.PathLike[str] | Iterable[str | Path]) -> list[str]:
    """The absolute paths and URLs that `find_scenes` would open, for one source or several.

    URLs are returned without their credentials, which `open_raster` restores.
    """
    if isinstance(sources, str | os.PathLike):
        sources = [os.fspath(sources)]
    paths: list[str] = []
    signed_urls: dict[str, str] = {}
    for source in (os.fspath(item) for item in sources):
        if is_url(source):
            paths.append(_register_url(source, signed_urls))
            continue
        path = resolve_existing_path(source)
        if not path.is_dir():
            paths.append(str(path))
            continue
        images = (
            f
            for f in list_input_files(path)
            if is_image(f) and not f.name.endswith((INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX))
        )
        found = sorted(map(str, images))
        if not found:
            raise InputError(
                f"{source}: no images in this folder ({' '.join(sorted(IMAGE_SUFFIXES))}). "
                "Name a file of another format directly."
            )
        paths += found
    return list(dict.fromkeys(paths))


def _register_url(url: str, signed_urls: dict[str, str]) -> str:
    """Return `url` without credentials. `signed_urls` maps the earlier results to the URLs as given."""
    public_url = register_credentials(url)
    if signed_urls.setdefault(public_url, url) != url:
        raise InputError(
            f"{public_url} is given twice with different credentials, which do not identify a scene. "
            "Give it once, or download the files if they differ."
        )
    clear_remote_cache(public_url)
    return public_url


def list_scene_files(images: Iterable[Image | str]) -> list[str]:
    """Every file that the images' pixels and positions depend on: sidecars and a VRT's sources too."""
    pending = [image if isinstance(image, str) else image.path for image in images]
    finder = SidecarFinder()
    files = dict.fromkeys(pending)
    for name in pending:  # as text, since a Path for each of many thousands delays a reused stage
        if is_url(name):
            clear_remote_cache(name)
        elif os.path.exists(name):  # noqa: PTH110
            files |= dict.fromkeys(finder.find_sidecars(name))
            if os.path.splitext(name)[1].lower() in SELF_CONTAINED_SUFFIXES:  # noqa: PTH122
                continue
        else:
            continue
        parts = _list_raster_files(name)
        pending += [part for part in parts if part not in files and is_image(_parse_file_path(part))]
        files |= dict.fromkeys(parts)
    return list(files)


def _list_raster_files(path: str) -> list[str]:
    """The other files that GDAL reads for the raster at `path`, as paths or as URLs without credentials."""
    with open_raster(path) as raster, report_read_errors(path):
        names = raster.files[1:] if is_url(path) else raster.files
        if is_url(path) and "?" in raster.name:
            # GDAL appends sidecar suffixes to the query, and a server that ignores it returns the scene.
            names = [name for name in names if not name.startswith(raster.files[0])]
    files = []
    for name in names:
        subdataset = None if is_url(name) else _SUBDATASET.match(name)
        file = subdataset["quoted"] or subdataset["plain"] if subdataset else name
        files.append(register_credentials(file) if is_url(file) else os.path.normpath(file))
    return files


def _parse_file_path(source: str) -> Path:
    """The path component of a URL, including one nested in `/vsicurl?url=`, or the local path `source`."""
    if not is_url(source):
        return Path(source)
    parts = urlsplit(source)
    if parts.path == "/vsicurl" and (nested_urls := parse_qs(parts.query).get("url")):
        return _parse_file_path(nested_urls[0])
    return Path(unquote(parts.path))


def _unique_ids(paths: Sequence[str]) -> list[str]:
    """Stems; those that clash, in any case, gain their directory, then their suffix, then a number."""
    files = list(map(_parse_file_path, paths))
    ids = [_safe(file.stem) for file in files]
    for form in ("{folder}_{stem}", "{folder}_{stem}_{suffix}", "{folder}_{stem}_{number}", "{number}"):
        counts = Counter(name.casefold() for name in ids)
        for i, file in enumerate(files):
            if counts[ids[i].casefold()] > 1:
                parts = {"folder": file.parent.name, "stem": file.stem, "suffix": file.suffix[1:]}
                ids[i] = _safe(form.format(number=i + 1, **parts))
    return ids


def _safe(name: str) -> str:
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", name).lstrip(".") or "scene"
    return name.encode(errors="replace")[-_MAX_ID_BYTES:].decode(errors="ignore")
