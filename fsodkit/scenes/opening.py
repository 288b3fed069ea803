"""Opening a raster with GDAL, and turning its failures into messages."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import rasterio
from rasterio._err import CPLE_BaseError, CPLE_OutOfMemoryError
from rasterio._path import _parse_path
from rasterio.env import ensure_env_with_credentials, getenv, hasenv, set_gdal_config
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, DatasetWriter

from fsodkit.credentials import SIGNED_URLS_VARIABLE, redact_response, restore_credentials
from fsodkit.errors import InputError, check_path_encoding
from fsodkit.scenes.files import is_url

MAX_SIDE_PX = 1_000_000
MAX_AREA_PX = 100_000_000_000

_CACHE_BYTES = 256 << 20  # holds a row of windows of a 30,000 px striped scene; GDAL's own is 5% of RAM
_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # ask for sidecars by name: a directory of tiles is slow to list
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # else a damaged JPEG is finished in grey
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that shortcut does not report a truncated file
    "GDAL_HTTP_CONNECTTIMEOUT": "20",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "1",
}


class _OptionalGeoreference:
    """Suppresses `NotGeoreferencedWarning` for one dataset: images without a georeference are valid.

    A warning filter would apply to the whole process, and `catch_warnings` is not thread-safe by default.
    """

    def _has_gcps_or_rpcs(self) -> bool:
        """rasterio calls this only to decide whether to warn."""
        return True


class _Reader(_OptionalGeoreference, DatasetReader):
    pass


class _Writer(_OptionalGeoreference, DatasetWriter):
    pass


_open_url = ensure_env_with_credentials(_Reader)


@cache
def _gdal_options() -> dict[str, str]:
    """Our options, less those that the user set in the environment. Bounds GDAL's cache on first use."""
    if "GDAL_CACHEMAX" not in os.environ:
        set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)
    return {name: value for name, value in _OPTIONS.items() if name not in os.environ}


def create_gdal_env() -> AbstractContextManager[object]:
    """Our options. Setting them costs as much as opening a small image, so hold this around a loop."""
    options = _gdal_options()
    return nullcontext() if hasenv() and options.items() <= getenv().items() else rasterio.Env(**options)


@contextmanager
def report_read_errors(path: str) -> Iterator[None]:
    """GDAL calls on `path`, whose failures name the file."""
    try:
        with create_gdal_env():
            yield
    except (RasterioError, CPLE_BaseError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, CPLE_OutOfMemoryError):
            raise MemoryError(str(cause)) from error
        if is_url(path):
            # The cause is not chained, because its text may contain credentials.
            failure = describe_remote_failure(path, str(cause))
            raise InputError(f"{path}: cannot be read as an image {failure}") from None
        hint = "If it is an image, it is truncated or corrupt: copy or export it again."
        if "libjpeg" in str(cause) and "remature end" not in str(cause):
            hint += " If it looks right in a viewer, set GDAL_ERROR_ON_LIBJPEG_WARNING=NO."
        raise InputError(f"{path}: cannot be read as an image ({str(cause).strip()}). {hint}") from error


def describe_remote_failure(url: str, cause: str) -> str:
    """GDAL's message `cause` in parentheses, without the credentials of `url`, and the remedies."""
    return (
        f"({redact_response(cause, url).strip()}). Check the address, and that the server answers range "
        "requests; or download the file. Credentials are not stored: for a scene that an earlier command was "
        f"given as a signed URL, set {SIGNED_URLS_VARIABLE} to a valid one (separate several with spaces)."
    )


def open_raster(path: str) -> DatasetReader:
    """An open raster that has bands and is within the size limits. The caller closes it."""
    check_path_encoding(path)
    if not is_url(path) and not os.path.exists(path):  # noqa: PTH110 - a Path is slow
        raise InputError(f"{path}: no such file. Check the path.")
    with report_read_errors(path):
        # Looking up cloud credentials costs as much as opening a small local file.
        raster = _open_url(restore_credentials(path)) if is_url(path) else _Reader(path)
    if problem := _problem(raster):
        raster.close()
        raise InputError(f"{path}: {problem}")
    return raster


def create_raster(
    path: str, driver: str, width: int, height: int, count: int, **profile: Any
) -> DatasetWriter:
    """`rasterio.open(path, "w+", ...)` without the warning for a missing georeference. Needs a GDAL `Env`."""
    return _Writer(_parse_path(path), "w+", driver=driver, width=width, height=height, count=count, **profile)


def _problem(raster: DatasetReader) -> str | None:
    if not raster.count:
        return (
            f"holds no bands of its own, only these parts: {', '.join(raster.subdatasets) or 'none'}. "
            "Choose one with `gdal_translate PART scene.vrt`."
        )
    if max(raster.shape) > MAX_SIDE_PX or raster.width * raster.height > MAX_AREA_PX:
        return (
            f"{raster.width:,} × {raster.height:,} px is past the limit of {MAX_SIDE_PX:,} px a side and "
            f"{MAX_AREA_PX // 10**9} gigapixels. Cut out the part you need with `gdal_translate -srcwin`."
        )
    if len(set(raster.dtypes)) > 1:
        return (
            f"its bands differ in type ({', '.join(raster.dtypes)}). "
            "Give them one with `gdal_translate -ot Float32`."
        )
    return None
