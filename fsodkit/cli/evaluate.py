"""`fsodkit evaluate`."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fsodkit.cli import options
from fsodkit.cli.output import configure_logging, console, print_result
from fsodkit.errors import InputError
lazy from fsodkit.cli.score_tables import print_comparison, print_scores
lazy from fsodkit.evaluation.gates import Gate, check_gates
lazy from fsodkit.report.page import REPORT_FILE
lazy from fsodkit.settings.evaluate import EvaluateSettings
lazy from fsodkit.settings.load import load_settings
lazy from fsodkit.stages.evaluate import check_same_test_set, evaluate


def command(
    model: Annotated[
        list[str] | None,
        Option(metavar="REF", help="A path, model:v3 or model:TAG. Default: the latest. Repeat to compare."),
    ] = None,
    detections: Annotated[
        list[str] | None,
        Option(metavar="FILE|REF", help="COCO results, CSV, a layer or detections:v2. Repeat to compare."),
    ] = None,
    truth: Annotated[
        Path | None, Option(metavar="FILE_OR_DIR", help="Ground truth for --detections.")
    ] = None,
    images: Annotated[
        list[str] | None, Option(metavar="PATH", help="Scenes for vector-layer inputs. Repeatable.")
    ] = None,
    aoi: options.AoiOption = None,
    complete_truth: Annotated[
        bool,
        Option("--complete-truth", help="Accept ground truth that spans only a small part of the imagery."),
    ] = False,
    protocol: Annotated[
        str | None,
        Option(metavar="NAME", help="voc07, voc12, coco, isaid or coco-uncapped. Default: the preset's."),
    ] = None,
    unit: Annotated[str | None, Option(metavar="NAME", help="scene or tile. Default: the preset's.")] = None,
    geometry: options.GeometryOption = None,
    max_distance: Annotated[
        str | None,
        Option(
            metavar="6m|10px", help="The distance within which points match. Default: half the object's size."
        ),
    ] = None,
    segmenter: options.SegmenterOption = None,
    fail_under: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Exit 3 if a metric is lower. Repeatable.")
    ] = None,
    min_score: Annotated[float | None, Option(help="Score threshold for precision, recall and F1.")] = None,
    novel: options.NovelOption = None,
    engine: Annotated[str | None, Option(metavar="NAME", help="hotcoco, or pycocotools.")] = None,
    label_field: options.LabelFieldOption = None,
    label_format: options.LabelFormatOption = None,
    config: options.ConfigOption = None,
    overrides: options.SetOption = None,
    device: options.DeviceOption = "auto",
    workspace: options.WorkspaceOption = None,
    as_json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    force: options.ForceOption = False,
    tag: options.TagOption = None,
) -> None:
    """Score a model on its own test set, or a file of detections against ground truth.

    \b
    Examples:
      fsodkit evaluate --fail-under novel.ap50=0.8
      fsodkit evaluate --detections found.json --truth labels.json --protocol coco
      fsodkit evaluate --detections found.gpkg --truth checked.gpkg --aoi plot.gpkg
      fsodkit evaluate --model model:v2 --model model:v3
    """
    configure_logging(quiet)
    gates = [Gate.parse(text) for text in fail_under or ()]
    settings = load_settings(
        EvaluateSettings,
        config=config,
        sets=overrides or (),
        protocol=protocol,
        unit=unit,
        geometry=geometry,
        max_distance=max_distance,
        segmenter=segmenter,
        min_score=min_score,
        novel=options.parse_novel(novel),
        engine=engine,
        complete_truth=complete_truth or None,
        label_field=label_field,
        label_format=label_format,
    )
    unset: list[Any] = [None]
    ref_pairs = list(product(model or unset, detections or unset))
    is_comparison = len(ref_pairs) > 1
    if is_comparison and tag:
        raise InputError("--tag names one result. Omit it when comparing.")
    if model and len(model) > 1 and not detections:
        check_same_test_set(workspace, model)
    artifacts = [
        evaluate(
            model=model_ref,
            detections=detections_ref,
            truth=truth,
            images=images or (),
            aoi=aoi,
            settings=settings,
            device=device,
            workspace=workspace,
            force=force,
            tag=tag,
        )
        for model_ref, detections_ref in ref_pairs
    ]
    names = [model_ref or detections_ref or "" for model_ref, detections_ref in ref_pairs]
    summaries = [artifact.manifest.summary for artifact in artifacts]
    if is_comparison:
        print_comparison(names, summaries)
    else:
        print_scores(summaries[0])
    for artifact in artifacts:
        console.print(f"Report: {artifact.path / REPORT_FILE}", soft_wrap=True)

    extra_json = {"protocol": summaries[-1]["protocol"], "metrics": summaries[-1]["metrics"]}
    if is_comparison:
        extra_json["evaluations"] = [
            {"name": name, "artifact": artifact.path, "id": artifact.id, "metrics": summary["metrics"]}
            for name, artifact, summary in zip(names, artifacts, summaries, strict=True)
        ]
    printed_artifacts = artifacts[-1:] if as_json else artifacts
    for artifact in printed_artifacts:
        print_result(artifact, as_json, **extra_json)
    for name, summary in zip(names, summaries, strict=True):
        check_gates(gates, summary["metrics"], name if is_comparison else "")
