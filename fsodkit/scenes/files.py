"""Which files count as input: those under a directory, and those that come with a file."""

import os
import re
from pathlib import Path

from fsodkit.errors import InputError

SELF_CONTAINED_SUFFIXES = frozenset(
    {".bmp", ".gif", ".j2k", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
"""Images that refer to no other image."""
IMAGE_SUFFIXES = SELF_CONTAINED_SUFFIXES | {".img", ".nitf", ".ntf", ".vrt"}
"""What counts as an image inside a directory. A file named directly may be anything that GDAL opens."""
INSTANCE_MASK_SUFFIX, SEMANTIC_MASK_SUFFIX = "_instance_id_RGB.png", "_instance_color_RGB.png"
"""iSAID keeps its labels as images beside the scenes."""
OUTPUT_LAYER_DESCRIPTION = "Written by fsodkit"
"""Marks an output layer in a GeoPackage. It is input only if the file has no other feature layer."""

_URL = re.compile(r"/vsi\w+[/?]|[a-z][a-z0-9+]+://", re.IGNORECASE)
_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")


def is_url(source: str) -> bool:
    """Whether this is a URL or one of GDAL's virtual paths."""
    return bool(_URL.match(source))


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """As GDAL looks for it: with the suffix in lower case, unless it exists only in upper case."""
    lower, upper = path.with_suffix(suffix), path.with_suffix(suffix.upper())
    return upper if not lower.exists() and upper.exists() else lower


def list_file_parts(path: Path) -> list[Path]:
    """A file, and then the others that make up a shapefile if it is one, whether they exist or not."""
    return [
        path,
        *(get_sidecar_path(path, part) for part in _SHAPEFILE_PARTS if path.suffix.lower() == ".shp"),
    ]


def list_layer_files(path: Path) -> list[Path]:
    """The files that hold a layer, with a GeoPackage's log of recent edits."""
    return [file for file in (*list_file_parts(path), Path(f"{path}-wal")) if file.is_file()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def resolve_existing_path(source: str | Path) -> Path:
    """The absolute path, with links left as they are, since sidecars lie beside a link."""
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if not path.exists():
        raise InputError(f"{source}: no such file or folder. Check the path, and quote it if it has spaces.")
    return path


def list_input_files(source: str | Path) -> list[Path]:
    """The file, or those under the directory, less hidden ones and the artifacts of a workspace inside it.

    An artifact that is named itself is searched, less its previews: the images beside its manifest.
    """
    root = resolve_existing_path(source)
    if not root.is_dir():
        return [root]
    files, visited = [], set()
    for parent, directories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        is_artifact = "manifest.json" in names and _is_artifact(directory)
        if (is_artifact and directory != root) or directory.resolve() in visited:
            directories.clear()
            continue
        visited.add(directory.resolve())
        directories[:] = sorted(name for name in directories if not name.startswith((".", "__MACOSX")))
        visible_files = [directory / name for name in sorted(names) if not name.startswith(".")]
        files += [file for file in visible_files if not (is_artifact and is_image(file))]
    return files


def _is_artifact(directory: Path) -> bool:
    """A manifest of any format starts with this key, which tells it from a user's own `manifest.json`."""
    manifest = directory / "manifest.json"
    if not re.fullmatch(r"v\d+", directory.name) or not manifest.is_file():
        return False
    with manifest.open("rb") as stream:
        return b'"needs_fsodkit"' in stream.read(4096)
