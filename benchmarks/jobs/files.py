"""Commands dominated by reading label files."""

from benchmarks.harness import Bench, JobFailedError
from benchmarks.inputs.labels import CLASS_COUNT, write_polygons, write_scored_boxes, write_xml_files


def time_evaluate(bench: Bench) -> None:
    """30,000 ground-truth boxes and 60,000 detections, against three COCO evaluators."""
    object_count, image_count = bench.select_size((30_000, 1500), smoke=(300, 15))
    directory = bench.get_input(write_scored_boxes, object_count=object_count, image_count=image_count)
    ground_truth = directory / "ground_truth.json"
    detections = directory / "detections.json"
    bench.add_note(
        f"{object_count:,} objects and {2 * object_count:,} detections "
        f"of {CLASS_COUNT} classes in {image_count:,} images."
    )
    fsodkit_run = bench.time_stage(
        "fsodkit evaluate", "evaluate", "--truth", ground_truth, "--detections", detections, "--protocol=coco"
    )
    ap = fsodkit_run.output["metrics"]["all"]["ap"]
    fsodkit_run.note = f"AP {100 * ap:.3f}"
    for package, target in (("pycocotools", {"min_value": 10}), ("faster-coco-eval", {}), ("hotcoco", {})):
        peer = bench.time_peer(package, "", "coco_score", package, ground_truth, detections)
        if peer:
            peer.note = f"AP {100 * peer.output['ap']:.3f}"
            if abs(peer.output["ap"] - ap) > 1e-5:
                raise JobFailedError(f"{package} computed a different AP.")
        bench.add_ratio(f"speed, against {package}", peer and peer.seconds, fsodkit_run.seconds, **target)


def time_prepare_splits(bench: Bench) -> None:
    """23,000 XML files, and a JSON file of 350,000 polygons."""
    file_count, polygon_count = bench.select_size((23_000, 350_000), smoke=(100, 1000))
    cases = (
        (f"{file_count:,} XML files", bench.get_input(write_xml_files, count=file_count), 15, {}),
        (
            f"{polygon_count:,} polygons",
            bench.get_input(write_polygons, count=polygon_count),
            60,
            {"max_value": 3000},
        ),
    )
    for name, directory, max_seconds, memory_target in cases:
        command = ("prepare-splits", directory, "--novel=class 0")
        workspace = bench.scratch / directory.name
        run = bench.time_stage(f"fsodkit prepare-splits, {name}", *command, workspace=workspace)
        bench.add_metric(f"time, {name}", run.seconds, " s", max_value=max_seconds)
        bench.add_metric(f"peak memory, {name}", run.peak_mb, " MB", **memory_target)
        reused_run = bench.time_stage("the same, reused", *command, workspace=workspace)
        bench.add_metric(f"time when reused, {name}", reused_run.seconds, " s", max_value=1)
