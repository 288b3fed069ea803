"""A model artifact as a zip file. The file may be anyone's, so nothing in it is trusted."""

import atexit
import functools
import shutil
import stat
import tempfile
import zlib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from fsodkit.artifacts.files import list_file_names
from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.manifest import MANIFEST_FILE, read_manifest
from fsodkit.errors import InputError

_MAX_MANIFEST_BYTES = 64 << 20
_MAX_COMPRESSION_RATIO = 20
_UNCHECKED_BYTES = 64 << 20
"""Up to this extracted size, any compression ratio is accepted. Weights compress by less than a half."""
_ARCHIVE_ERRORS = (BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error)


def write_archive(path: Path, directory: Path) -> None:
    """Write the files of `directory` to the zip file `path`. Equal files give equal bytes."""
    with ZipFile(path, "w") as archive:
        for name in list_file_names(directory):
            member = ZipInfo(name)
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            member.file_size = (directory / name).stat().st_size
            with (directory / name).open("rb") as source, archive.open(member, "w") as destination:
                shutil.copyfileobj(source, destination)


def extract_model(path: Path) -> Path:
    """Return a temporary directory with the verified files of the model in the zip file `path`.

    The directory lasts until the process exits, and is reused while `path` is unchanged.
    """
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is an ONNX graph, which fsodkit does not load. Give the model's .zip.")
    status = path.stat()
    return _extract_model(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


@functools.cache
def _extract_model(path: Path, stat_signature: tuple[int, ...]) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="fsodkit-model-")).resolve()
    try:
        with ZipFile(path) as archive:
            _extract_listed_files(archive, directory, path.stat().st_size)
    except BaseException as error:
        shutil.rmtree(directory, ignore_errors=True)
        if isinstance(error, InputError):  # from `read_manifest`
            raise InputError(str(error).replace(str(directory), str(path))) from error
        if isinstance(error, _ARCHIVE_ERRORS):
            raise InputError(
                f"{path} is not a readable model archive ({error}). Give an unaltered .zip from "
                "`fsodkit export`, or a directory that fsodkit wrote."
            ) from error
        raise
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _extract_listed_files(archive: ZipFile, directory: Path, archive_size: int) -> None:
    """Extract the manifest and the files that it lists. No member's own name becomes a path."""
    prefix = _find_prefix(archive)
    _extract_member(archive, prefix + MANIFEST_FILE, directory / MANIFEST_FILE, _MAX_MANIFEST_BYTES)
    manifest = read_manifest(directory)  # which rejects names that lead outside `directory`
    if manifest.kind != "model":
        raise BadZipFile(f"it holds a {manifest.kind} artifact")
    if not manifest.has_valid_hashes():
        raise BadZipFile(f"{MANIFEST_FILE} has changed")
    total_size = sum(abs(record.size) for record in manifest.files.values())
    if total_size > max(_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * archive_size):
        raise BadZipFile(f"its {archive_size:,} bytes would extract to {total_size:,}")
    for name, record in manifest.files.items():
        _extract_member(archive, prefix + name, directory / name, record.size)
        if hash_file(directory / name) != record.sha256:
            raise BadZipFile(f"{name} has changed")


def _find_prefix(archive: ZipFile) -> str:
    """Return the directory of the one manifest: none, or that of a model directory that a user zipped."""
    names = [name for name in archive.namelist() if name.rpartition("/")[2] == MANIFEST_FILE]
    if len(names) != 1:
        raise BadZipFile(f"it has {len(names)} files named {MANIFEST_FILE}, and a model has one")
    return names[0].removesuffix(MANIFEST_FILE)


def _extract_member(archive: ZipFile, name: str, destination: Path, max_size: int) -> None:
    """Write the member `name` as the new regular file `destination`, unless it exceeds `max_size` bytes."""
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise BadZipFile(f"{name} is missing") from None
    if member.file_size > max_size:
        raise BadZipFile(f"{name} has {member.file_size:,} bytes, expected at most {max_size:,}")
    if member.flag_bits & 1:
        raise BadZipFile(f"{name} is encrypted")
    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # The others decompress without a size limit.
        raise BadZipFile(f"{name} is compressed with a method other than deflate")
    if member.header_offset < 0:
        raise BadZipFile(f"the start of {name} is missing")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, destination.open("xb") as stream:
            shutil.copyfileobj(source, stream)
    except FileExistsError, NotADirectoryError:
        raise BadZipFile(f"{name} conflicts with another file") from None
