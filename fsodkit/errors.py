"""The errors that users see: one message with the location, the cause and a hint."""

import errno
from collections.abc import Sequence

from fsodkit.credentials import redact_credentials

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A full disk, a full quota, or a limit on file size."""


class FsodkitError(Exception):
    """A failure that is explained to the user instead of shown as a traceback."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class InputError(FsodkitError):
    """Bad usage or input."""

    exit_code = 2


class GateError(FsodkitError):
    """A `--fail-under` gate was missed."""

    exit_code = 3


def check_path_encoding(path: str) -> None:
    """Raise `InputError` if `path` is not valid UTF-8, which GDAL and the stored JSON files require."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise create_encoding_error(path) from None


def create_encoding_error(path: str) -> InputError:
    """The error for a `path` that holds surrogate escapes. It shows their bytes in hexadecimal."""
    escaped_path = path.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return InputError(
        f"{escaped_path}: the path is not valid UTF-8. Rename the file or directory, for example with "
        "`convmv -f latin1 -t utf8 -r --notest DIRECTORY`."
    )


def format_list(names: Sequence[str], max_count: int = 1) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )
