"""What the readers of an artifact's own files share. The artifact may be anyone's, so none is trusted."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from fsodkit.credentials import register_credentials
from fsodkit.errors import InputError
from fsodkit.scenes.files import is_url
from fsodkit.structures.dataset import Image

_PLAIN_NAME = re.compile(r'(?!\.)[^\x00-\x1f<>:"/\\|?*]+')
_MALFORMED = (AttributeError, BadZipFile, EOFError, LookupError, RecursionError, TypeError, ValueError)


@contextmanager
def report_corruption(path: Path, description: str, *more: type[Exception]) -> Iterator[None]:
    """Turn whatever goes wrong with reading `path` into a message."""
    refused: tuple[type[Exception], ...] = (OSError, zlib.error, *_MALFORMED, *more)
    try:
        yield
    except refused as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} is not a readable {description} ({cause}). Get an unaltered copy, "
            f"or make it with --force."
        ) from error


def validate_file_name(name: str) -> str:
    """`name`, if it can only mean a file directly inside a directory, on every platform."""
    if not _PLAIN_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a plain file name, and could point outside the artifact")
    return name


def encode_images(images: Iterable[Image]) -> list[dict[str, Any]]:
    """Return the JSON record of each image, as `splits.json` and detections files store it."""
    return [
        {
            "id": image.id,
            "path": image.path,
            "width": image.width,
            "height": image.height,
            "subset": image.subset,
            "scene": image.scene,
            "x": image.x,
            "y": image.y,
        }
        for image in images
    ]


def decode_images(records: Iterable[dict[str, Any]]) -> tuple[Image, ...]:
    """Invert `encode_images`. An id must be a plain file name, because tiles are named after it."""
    return tuple(
        Image(
            id=validate_file_name(record["id"]),
            path=_decode_path(record["path"]),
            width=record["width"],
            height=record["height"],
            subset=record["subset"],
            scene=record["scene"],
            x=record["x"],
            y=record["y"],
        )
        for record in records
    )


def _decode_path(path: str) -> str:
    """Older files hold signed URLs, which must still open but not be copied into new files."""
    return register_credentials(path, is_stored=True) if is_url(path) else path
