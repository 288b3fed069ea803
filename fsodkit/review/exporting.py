"""Step 5: the layer of objects, the counts and the report, as files beside the edits file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.formats.writers.output_ledger import get_ledger_directory
from fsodkit.inference.export import Export
from fsodkit.review.jobs import Stage
from fsodkit.review.results import produce_detections
from fsodkit.review.sampling import prepare_count
from fsodkit.review.session import Session
from fsodkit.settings.find import FindSettings
from fsodkit.settings.geometry import Geometry
from fsodkit.stages.predict import list_source_files, plan_export
from fsodkit.stages.shapes import produce_shapes, read_input_spec

_COUNT_FILES = ("counts.csv", "report.html")


@dataclass(frozen=True)
class PendingExport:
    """The results of a review at one moment, and the files for them. Its methods need no session."""

    objects: Artifact
    """With boxes. `shape_stage` returns them with the geometry of `layer`."""
    counts: Artifact
    layer: Export
    count_files: list[OutputFile]
    shape_stage: Stage | None
    """None if the geometry needs no segmenter."""

    @classmethod
    def from_session(cls, session: Session, suffix: str, geometry: Geometry = "box") -> Self:
        """Plan the export of the objects as `geometry`, in the format of `suffix`.

        Raises:
            InputError: If a file was edited since an earlier export.
        """
        workspace = session.options.workspace
        directory = session.edits.path.with_name(f"{session.edits.path.stem}-export")
        inputs = [session.edits.path, *list_source_files(session.images, session.options.zones)]
        classes = session.list_classes()
        layer = plan_export(
            workspace,
            directory / f"objects{suffix}",
            False,
            inputs,
            session.images,
            classes,
            geometry=geometry,
        )
        ledger = get_ledger_directory(workspace.root)
        count_files = [OutputFile(directory / name, ledger, inputs) for name in _COUNT_FILES]
        for file in count_files:
            file.check()
        counts = prepare_count(session)()
        objects = produce_detections(session, with_plots=True)
        settings = session.options.settings.model_copy(update={"geometry": geometry})
        shape_stage = partial(_fit_shapes, workspace.root, objects.path, settings)
        return cls(objects, counts, layer, count_files, shape_stage if settings.has_polygons else None)

    def write_files(self, objects: Artifact) -> list[Path]:
        """Write `objects`, which have their geometry, the counts and the report. Return their paths."""
        self.layer.write(objects, objects.manifest.summary["min_score"], with_source=True)
        for file in self.count_files:
            file.write(self._copy_count_file)
        return [self.layer.file.path, *(file.path for file in self.count_files)]

    def _copy_count_file(self, staged: Path) -> None:
        staged.write_bytes(self.counts.file(staged.name).read_bytes())


def _fit_shapes(workspace_root: Path, objects_path: Path, settings: FindSettings) -> Artifact:
    workspace = Workspace.open(workspace_root)
    objects = Artifact.open(objects_path)
    return produce_shapes(
        workspace,
        objects,
        read_input_spec(workspace, objects),
        settings,
        settings.scan,
        objects.manifest.summary["min_score"],
        device=settings.finetune.device,
    )
