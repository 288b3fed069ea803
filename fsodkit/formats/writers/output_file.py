"""Writing a user-specified output file without overwriting an input or an edited file."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fsodkit.artifacts.files import check_disk_space
from fsodkit.artifacts.hashing import hash_file
from fsodkit.errors import DISK_FULL_ERRNOS, FsodkitError, InputError
from fsodkit.formats.vector_io import copy_dataset
from fsodkit.formats.writers.output_ledger import OutputOrigin, has_pending_edits, record_output_origin
from fsodkit.scenes.files import get_sidecar_path, list_file_parts

_SHAPEFILE_INDEXES = (".qix", ".sbn", ".sbx")


@dataclass(frozen=True)
class OutputFile:
    """An output file, with the sidecars of its format."""

    path: Path
    ledger: Path
    """The directory that records the hash of every output, by which a later edit is detected."""
    inputs: Sequence[str | Path] = ()
    overwrite: bool = False

    def check(self) -> None:
        """Raise the InputError that `write` would raise for this destination, without writing."""
        for file in self._list_destinations():
            directory = next(parent for parent in file.parents if parent.exists())
            if not directory.is_dir() or not os.access(directory, os.W_OK):
                raise InputError(f"{self.path}: cannot write in {directory}. Give -o a writable directory.")
            if not file.exists(follow_symlinks=False):
                continue
            if not file.is_file():
                raise InputError(f"{file}: this is not a regular file. Give -o another name.")
            is_own_output = self._get_marker_path(file).exists()
            # The `.prj` of an earlier `scene.shp` is next to `scene.tif`, and is listed as its sidecar.
            inputs = () if is_own_output and file.suffix.lower() == ".prj" else self.inputs
            if any(Path(source).exists() and file.samefile(source) for source in inputs):
                raise InputError(f"{file}: this is an input, and is never replaced. Give -o another name.")
            if not self.overwrite and not is_own_output:
                scope = "its layer of detections" if self._is_geopackage else "it"
                raise InputError(
                    f"{file}: it exists, and was edited or was not written from this workspace. "
                    f"Give -o another name, or --overwrite to replace {scope}."
                )
        if not self.overwrite and self.path.exists() and has_pending_edits(self.path):
            raise InputError(
                f"{self.path}: another program has edits to it in {self.path.resolve().name}-wal. "
                "Give -o another name, or close that program and give --overwrite."
            )

    def write(self, writer: Callable[[Path], None], origin: OutputOrigin | None = None) -> None:
        """Call `writer` with a path of the same name in a staging directory, then rename the result.

        `writer` receives a copy of an existing GeoPackage to update. Symbolic links and permissions are kept.
        `origin` is recorded in the ledger.
        """
        try:
            self.ledger.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                directory = _create_staging_directory(self.path.resolve().parent, stack)
                staged = directory / (self.path.resolve().stem + self.path.suffix.lower())
                if self._is_geopackage and self.path.is_file():
                    copy_dataset(self.path, staged)
                writer(staged)
                check_disk_space(directory)  # GDAL reports no error when its last write fails
                self.check()  # again, as predicting may have taken hours
                for part in filter(Path.exists, list_file_parts(staged)):
                    self._get_marker_path(part).touch()
                if origin:
                    record_output_origin(self.ledger, staged, self.path, origin)
                self._publish(list_file_parts(staged), stack)
        except OSError as error:
            cause = str(error.strerror).rpartition(" failed: ")[2]  # GDAL quotes its SQL before the cause
            failure = f"{self.path}: cannot be written ({cause})."
            if error.errno in DISK_FULL_ERRNOS:
                raise FsodkitError(f"{failure} Free some space, or try another -o.") from error
            if error.errno is None:  # GDAL sets no errno, for a full disk or for anything else
                raise FsodkitError(f"{failure} Check the free disk space, or try another -o.") from error
            raise InputError(f"{failure} Try another -o.") from error

    @property
    def _is_geopackage(self) -> bool:
        return self.path.suffix.lower() == ".gpkg"

    def _list_main_paths(self) -> list[Path]:
        """`path`, and its target if it is a link: a Shapefile needs its sidecars beside both."""
        target = self.path.resolve()
        has_sidecars = len(list_file_parts(target)) == len(list_file_parts(self.path))
        return [self.path, target] if has_sidecars else [self.path]

    def _list_destinations(self) -> dict[Path, int]:
        """Each file to replace, with links resolved, and its index in `list_file_parts`."""
        return {
            part.resolve(): index
            for main_path in self._list_main_paths()
            for index, part in enumerate(list_file_parts(main_path))
        }

    def _publish(self, staged_parts: list[Path], stack: ExitStack) -> None:
        """Rename `staged_parts` to their destinations, the main file last."""
        replacements: dict[Path, Path | None] = {}
        for destination, index in sorted(self._list_destinations().items(), key=lambda item: -item[1]):
            staged = staged_parts[index]
            if not staged.exists():
                replacements[destination] = None
                continue
            if destination.parent != staged.parent.parent or staged in replacements.values():
                # A rename cannot cross file systems.
                staged = staged.copy_into(_create_staging_directory(destination.parent, stack))
            if previous := next(filter(Path.exists, (destination, self.path)), None):
                _copy_permissions(previous, staged)
            replacements[destination] = staged
        for stale in self._list_stale_files():
            stale.unlink(missing_ok=True)
        for destination, replacement in replacements.items():
            if replacement:
                replacement.replace(destination)
            else:
                destination.unlink(missing_ok=True)

    def _list_stale_files(self) -> list[Path]:
        """Return the files that describe the old output. A `.shp` is removed first and replaced last."""
        target = self.path.resolve()
        if self.path.suffix.lower() == ".shp":
            indexes = [
                get_sidecar_path(path, suffix)
                for path in self._list_main_paths()
                for suffix in _SHAPEFILE_INDEXES
            ]
            return [target, *indexes]
        return [Path(f"{target}-{suffix}") for suffix in ("wal", "shm", "journal") if self._is_geopackage]

    def _get_marker_path(self, file: Path) -> Path:
        return self.ledger / hash_file(file)


def _create_staging_directory(parent: Path, stack: ExitStack) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".fsodkit-", dir=parent)))


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, and the group where the platform and the user's memberships allow."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(destination, -1, source.stat().st_gid)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        shutil.copymode(source, destination)
