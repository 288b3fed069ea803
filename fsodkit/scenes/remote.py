"""Remote files through GDAL's virtual file system, so that its authentication, proxy and retry options apply.

rasterio does not expose these C functions. They are called in the GDAL library that it has loaded.
"""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from fsodkit.credentials import restore_credentials
from fsodkit.errors import InputError
from fsodkit.scenes.opening import create_gdal_env, describe_remote_failure

_GDAL_LIBRARY_NAME = re.compile(r"(lib)?gdal[-.\d]")
_POINTER, _TEXT, _SIZE = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
_SIGNATURES = {
    "CSLDestroy": (None, [_POINTER]),
    "CSLFetchNameValue": (_TEXT, [_POINTER, _TEXT]),
    "VSICurlPartialClearCache": (None, [_TEXT]),
    "VSIErrorReset": (None, []),
    "VSIFCloseL": (ctypes.c_int, [_POINTER]),
    "VSIFOpenExL": (_POINTER, [_TEXT, _TEXT, ctypes.c_int]),
    "VSIFReadL": (_SIZE, [_POINTER, _SIZE, _SIZE, _POINTER]),
    "VSIFSeekL": (ctypes.c_int, [_POINTER, ctypes.c_uint64, ctypes.c_int]),
    "VSIFTellL": (ctypes.c_uint64, [_POINTER]),
    "VSIGetFileMetadata": (_POINTER, [_TEXT, _TEXT, _POINTER]),
    "VSIGetLastErrorMsg": (_TEXT, []),
}
"""Return type and argument types, by function name."""


class RemoteFile:
    """An open HTTP resource. `size` is its length in bytes."""

    def __init__(self, url: str, handle: int) -> None:
        self._url, self._handle, self._gdal = url, handle, _load_gdal()
        self._gdal.VSIFSeekL(handle, 0, os.SEEK_END)
        self.size: int = self._gdal.VSIFTellL(handle)

    def read_range(self, offset: int, byte_count: int) -> bytes:
        """Read `byte_count` bytes from `offset`, or up to the end of the file."""
        buffer = ctypes.create_string_buffer(min(byte_count, self.size - offset))
        self._gdal.VSIFSeekL(self._handle, offset, os.SEEK_SET)
        if self._gdal.VSIFReadL(buffer, 1, len(buffer), self._handle) != len(buffer):
            raise _create_error(self._url)
        return buffer.raw

    def fetch_headers(self, *names: str) -> list[str]:
        """The values of the response headers `names`; an empty string for one that is absent."""
        headers = self._gdal.VSIGetFileMetadata(_get_virtual_path(self._url), b"HEADERS", None)
        try:
            values = [self._gdal.CSLFetchNameValue(headers, name.encode()) for name in names]
            return [(value or b"").decode("latin-1").strip() for value in values]
        finally:
            self._gdal.CSLDestroy(headers)


@contextmanager
def open_remote_file(url: str) -> Iterator[RemoteFile]:
    """Open the current version of the HTTP resource `url`, with its registered credentials."""
    gdal = _load_gdal()
    with create_gdal_env():
        clear_remote_cache(url)
        gdal.VSIErrorReset()
        handle = gdal.VSIFOpenExL(_get_virtual_path(url), b"rb", True)
        if not handle:
            raise _create_error(url)
        try:
            yield RemoteFile(url, handle)
        finally:
            gdal.VSIFCloseL(handle)


def clear_remote_cache(url: str) -> None:
    """Discard the size and blocks of `url` that GDAL otherwise caches until the process exits."""
    _load_gdal().VSICurlPartialClearCache(_get_virtual_path(url))


def _get_virtual_path(url: str) -> bytes:
    signed_url = restore_credentials(url)
    return (signed_url if signed_url.startswith("/vsi") else f"/vsicurl/{signed_url}").encode()


def _create_error(url: str) -> InputError:
    cause = _load_gdal().VSIGetLastErrorMsg().decode(errors="replace") or "a request failed"
    return InputError(f"{url} cannot be reached {describe_remote_failure(url, cause)}")


@cache
def _load_gdal() -> ctypes.CDLL:
    """The GDAL library that rasterio uses. A pyogrio wheel bundles another, with separate options."""
    paths = [path for path in map(Path, ctypes.util.dllist()) if _GDAL_LIBRARY_NAME.match(path.name)]
    gdal = ctypes.CDLL(min(paths, key=lambda path: "rasterio" not in path.resolve().parent.as_posix()))
    for name, (return_type, argument_types) in _SIGNATURES.items():
        function = getattr(gdal, name)
        function.restype, function.argtypes = return_type, argument_types
    return gdal
