"""`find`: detect the objects that resemble a few example boxes. It chains `finetune` and `predict`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fsodkit.artifacts.artifact import StagingDirectory
from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections, write_detections
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.store import Artifact, Ref, Workspace, check_tag
from fsodkit.data.complete_areas import find_in_complete_areas, read_complete_polygons
from fsodkit.data.example_matching import remove_marked_detections
from fsodkit.data.examples import prepare_examples
from fsodkit.errors import InputError
from fsodkit.formats.readers.aoi import read_aoi
from fsodkit.inference.shapes import ShapeFitter
from fsodkit.report.preview import write_preview
from fsodkit.scenes.sources import resolve_scene_paths
from fsodkit.settings.find import FindSettings
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.stages.detection_summary import log_detection_summary, write_detection_overview
from fsodkit.stages.finetune import finetune
from fsodkit.stages.predict import check_output_format, detect_objects, list_source_files, plan_export
from fsodkit.stages.shapes import list_segmenter_files
from fsodkit.structures.boxes import Flags
from fsodkit.structures.dataset import Image
from fsodkit.structures.instances import Instances, Origin

log = logging.getLogger(__name__)

REVISION = 4
PREVIEW_FILE = "preview.png"
_MIN_AGREEMENT = 0.75


class _OutputSettings(GeometrySettings):
    min_score: float


def find(
    images: str | Path | Sequence[str | Path],
    *,
    examples: str | Path,
    rejects: str | Path | None = None,
    complete: str | Path | None = None,
    output: str | Path | None = None,
    output_format: str | None = None,
    overwrite: bool = False,
    aoi: str | Path | None = None,
    model: Ref = None,
    weights: str | Path | None = None,
    settings: FindSettings | None = None,
    workspace: Workspace | str | Path | None = None,
    force: bool = False,
    tag: str | None = None,
) -> Artifact:
    """Fine-tune a model on `examples`, run it on `images`, and return the `detections` artifact.

    The artifact holds the examples and the detections of every score.

    Args:
        images: Files, directories or URLs.
        examples: A label file with boxes or points on some of the target objects in `images`.
        rejects: A label file with false positives. They are trained on and removed from the result.
        complete: A layer of polygons inside which every object is in `examples`. The rest of them is
            trained on as background, and no detection in them is kept.
        output: A file to which the detections scoring at least `settings.min_score` are exported.
        output_format: `dota` or `yolo-obb`, for text in the directory or `.txt` file `output`.
        overwrite: Replace `output` even if it was edited.
        aoi: A polygon layer that restricts inference and the output, but not training.
        model: The initial model; by default, the pretrained backbone.
        weights: A local file of backbone weights.
        force: Train and run inference even if the workspace holds the results.
        tag: A name for both the new model and the detections.
    """
    workspace = Workspace.open(workspace)
    settings = settings or FindSettings()
    aoi = Path(aoi) if aoi else None
    complete = Path(complete) if complete else None
    if not images:
        raise InputError("There is no image to search. Specify files, directories or URLs.")
    check_tag(tag)
    check_output_format(output, output_format)
    splits = prepare_examples(
        workspace, resolve_scene_paths(images), examples, rejects, complete, settings, force
    )
    dataset = read_splits(splits.path, settings.has_polygons)
    inputs = [*splits.manifest.sources, *list_source_files(dataset.images, aoi), *filter(None, [weights])]
    export = None
    if output is not None:
        export = plan_export(
            workspace,
            output,
            overwrite,
            inputs,
            dataset.images,
            dataset.classes,
            geometry=settings.geometry,
            output_format=output_format,
        )
    complete_areas = read_complete_polygons(splits)
    # A truncated example is not trained on, but in a complete area no detection can take its place.
    example_instances = dataset.instances[
        ~dataset.instances.ignore | find_in_complete_areas(dataset, complete_areas)
    ]
    example_instances = replace(example_instances, ignore=np.zeros(len(example_instances), bool))
    output_examples = example_instances
    if aoi:
        output_examples = example_instances[_find_inside_aoi(example_instances, dataset.images, aoi)]

    counts = splits.manifest.summary["examples"]
    log.info(
        "Step 1 of 2: learning from %s", ", ".join(f"{count} of {name}" for name, count in counts.items())
    )
    finetuned_model = finetune(
        settings=settings.finetune.model_copy(update={"keep_classes": False}),
        model=model or "none",
        data=splits,
        weights=weights,
        workspace=workspace,
        force=force,
        tag=tag,
    )
    log.info("Step 2 of 2: searching")
    device = settings.finetune.device
    card = read_card(finetuned_model)
    raw_detections = detect_objects(
        workspace, finetuned_model, dataset.images, settings.scan, aoi=aoi, device=device, force=force
    )

    min_score = card.min_score if settings.min_score is None else settings.min_score

    def build(staging: StagingDirectory) -> dict[str, Any]:
        detections = read_detections(raw_detections.file(DETECTIONS_FILE))
        new_instances = remove_marked_detections(detections, splits, min_score)
        input_spec = card.input_spec.override(settings.scan.bands, settings.scan.alpha)
        origin = np.full(len(output_examples), Origin.EXAMPLE, np.uint8)
        instances = Instances.concatenate([replace(output_examples, origin=origin), new_instances])
        instances = instances[np.argsort(instances.image_indices, kind="stable")]
        detections = ShapeFitter(settings, device, settings.scan.precision).add_shapes(
            replace(detections, instances=instances),
            instances.scores >= min_score,
            input_spec,
            staging.scratch,
        )
        write_preview(
            staging.path / PREVIEW_FILE,
            replace(detections, instances=detections.instances[instances.origin != Origin.EXAMPLE]),
            min_score,
            settings.geometry,
            input_spec=input_spec,
        )
        write_detections(staging.path / DETECTIONS_FILE, detections)
        write_detection_overview(staging.path, detections, min_score, aoi, settings.geometry)
        object_counts = instances[instances.scores >= min_score].count_by_class(detections.classes)
        return {
            "model": finetuned_model.id,
            "detections": len(instances),
            "min_score": min_score,
            "objects": object_counts,
        }

    result = workspace.produce(
        "detections",
        stage="find",
        revision=REVISION,
        settings=_OutputSettings(
            min_score=min_score, geometry=settings.geometry, segmenter=settings.segmenter
        ),
        sources=list_segmenter_files(settings),
        build=build,
        inputs={"detections": raw_detections, "splits": splits},
        force=force,
        tag=tag,
    )
    exported = export.write(result, min_score, with_source=True) if export else None
    log.info("See the highest- and lowest-scoring detections in %s", result.path / PREVIEW_FILE)
    log.info("Search other scenes with `fsodkit predict SCENE --model %s`", finetuned_model.id)
    log_detection_summary(workspace, result, min_score, exported)
    warn_of_poor_evidence(finetuned_model.manifest.summary.get("agreement", {}))
    return result


def warn_of_poor_evidence(agreement: dict[str, float]) -> None:
    """Warn of each class whose first and last rounds share less than `_MIN_AGREEMENT` of their detections."""
    for name, fraction in agreement.items():
        if fraction < _MIN_AGREEMENT:
            log.warning(
                "The evidence for %s is poor: only %.0f%% of its detections were also made in the first "
                "round of training, so its count may be far off. Add 20 examples, above all of the kinds "
                "that were missed, give false positives as --rejects, or mark every object in one area and "
                "give that area as --complete.",
                name,
                100 * fraction,
            )


def _find_inside_aoi(instances: Instances, images: Sequence[Image], aoi: Path) -> Flags:
    """Return a mask of the `instances` whose box centre lies in the layer `aoi`."""
    polygons_by_path = read_aoi(aoi, [image.path for image in images])
    polygons = np.array([polygons_by_path[image.path] for image in images])
    centres = (instances.boxes[:, :2] + instances.boxes[:, 2:]) / 2
    return shapely.intersects_xy(polygons[instances.image_indices], centres)
