"""Exporting detections to the `-o` file, which is validated before inference and written after it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fsodkit.artifacts.hashing import hash_file
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.artifacts.store import Artifact
from fsodkit.errors import InputError, check_path_encoding
from fsodkit.formats.writers.oriented_text import TEXT_FORMATS, format_texts, list_text_paths
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.formats.writers.output_ledger import OutputOrigin
from fsodkit.formats.writers.tables import read_coco_ids, write_coco_results, write_csv
from fsodkit.formats.writers.vector import DRIVERS, select_layer_crs, write_layer
from fsodkit.inference.mosaic import merge_scenes
from fsodkit.scenes.georeference import Georeference
from fsodkit.scenes.reader import Scene
from fsodkit.settings.geometry import Geometry
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances

log = logging.getLogger(__name__)

SUFFIXES = (*DRIVERS, ".csv", ".json", ".txt")


class Export:
    """A validated export. The constructor raises `InputError` for anything that would make `write` fail.

    Args:
        file: The destination. Its suffix selects the format.
        images: The images that inference will run on.
        classes: The model's class names.
        coco_ids: A COCO file whose image and category ids the COCO results use.
        geometry: The shape to write.
        text_format: `dota` or `yolo-obb`, for which `file` may be a directory. A `.txt` file implies `dota`.
    """

    def __init__(
        self,
        file: OutputFile,
        images: Sequence[Image],
        classes: Sequence[str],
        coco_ids: Path | None = None,
        geometry: Geometry = "box",
        text_format: str | None = None,
    ) -> None:
        self.file = file
        self._geometry = geometry
        self._suffix = file.path.suffix.lower()
        self._text_format = text_format or ("dota" if self._suffix == ".txt" else None)
        if self._text_format:
            self._text_files = self._plan_text_files(images, self._text_format)
            return
        if self._suffix not in SUFFIXES:
            raise InputError(
                f"{file.path}: unsupported output suffix. Use one of {', '.join(SUFFIXES)}, or a directory "
                f"with --output-format {' or '.join(TEXT_FORMATS)}."
            )
        if self._suffix in DRIVERS:
            check_path_encoding(file.path.name)  # It becomes the layer's name.
        file.check()
        dataset = Dataset(tuple(images), tuple(classes), Instances.from_boxes())
        self._coco_ids = read_coco_ids(coco_ids, dataset) if coco_ids else None
        self._georeferences: dict[str, Georeference | None] = {}
        if self._suffix != ".json":
            self._georeferences = {image.path: _read_georeference(image) for image in images}
        if self._suffix in DRIVERS and images:
            crs = select_layer_crs(file.path, list(self._georeferences), list(self._georeferences.values()))
            if not crs:
                log.warning("%s has no CRS, so %s will have none either.", images[0].path, file.path)

    def _plan_text_files(self, images: Sequence[Image], text_format: str) -> list[OutputFile]:
        if text_format not in TEXT_FORMATS:
            raise InputError(
                f"--output-format {text_format!r} is invalid: expected {' or '.join(TEXT_FORMATS)}."
            )
        if self._suffix in SUFFIXES and self._suffix != ".txt":
            raise InputError(
                f"{self.file.path}: --output-format {text_format} needs a directory or a .txt file."
            )
        if self._geometry == "point":
            raise InputError(f"{self.file.path}: {text_format} text cannot hold points. Use -o FILE.csv.")
        inputs = [path for path in self.file.inputs if Path(path).resolve().suffix.lower() == ".txt"]
        paths = list_text_paths(self.file.path, images, text_format)
        files = [replace(self.file, path=path, inputs=inputs) for path in paths]
        for file in files:
            file.check()
        return files

    def _write_texts(self, detections: Dataset, text_format: str, origin: OutputOrigin) -> None:
        texts = format_texts(detections, text_format, self._geometry)
        for index, (file, text) in enumerate(zip(self._text_files, texts, strict=True)):
            has_every_detection = index == 0 and len(detections.images) == 1
            file.write(partial(_write_text, text), origin if has_every_detection else None)

    def _write_dataset(self, detections: Dataset, with_source: bool, path: Path) -> None:
        if self._suffix == ".json":
            write_coco_results(path, detections, self._coco_ids, with_source, self._geometry)
        elif self._suffix == ".csv":
            write_csv(path, detections, with_source, self._geometry, self._list_georeferences(detections))
        else:
            write_layer(path, detections, self._list_georeferences(detections), with_source, self._geometry)

    def _list_georeferences(self, detections: Dataset) -> list[Georeference | None]:
        return [self._georeferences[image.path] for image in detections.images]

    def write(self, artifact: Artifact, min_score: float, with_source: bool = False) -> Instances:
        """Write and return the detections of `artifact` that score `min_score` or more.

        A vector layer has each object once. The other formats list the detections of each image.
        `with_source` adds the field that distinguishes examples from model outputs.
        """
        detections_path = artifact.file(DETECTIONS_FILE)
        detections = read_detections(detections_path)
        origin = OutputOrigin(artifact.id, hash_file(detections_path), min_score)
        if self._suffix in DRIVERS:
            detections = merge_scenes(detections, self._list_georeferences(detections))
        scores = detections.instances.scores
        kept = replace(detections, instances=detections.instances[scores >= min_score])
        if self._text_format:
            self._write_texts(kept, self._text_format, origin)
        else:
            self.file.write(partial(self._write_dataset, kept, with_source), origin)
        log.info(
            "Wrote %s objects scoring %g or more to %s", f"{len(kept.instances):,}", min_score, self.file.path
        )
        if len(scores) and not len(kept.instances):
            log.warning(
                "No detection scored %g or more; the maximum score is %.2g. Try a lower --min-score.",
                min_score,
                scores.max(),
            )
        return kept.instances


def _write_text(text: str, path: Path) -> None:
    path.write_text(text, encoding="utf-8")


def _read_georeference(image: Image) -> Georeference | None:
    """Return the georeference even if it has no CRS, as with a world file alone. The layer then has none."""
    with Scene(image.path) as scene:
        return scene.position
