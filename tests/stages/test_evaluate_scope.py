"""What `evaluate` scores: areas of interest, examples, cut lists, artifacts and several models."""

import csv
import json
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio.transform import Affine

from tests.stub_detector import CLASSES, NORTH_UP, UTM, StubDetector, make_model, use_detector, write_scene

FORMATS = [".csv", ".json", ".gpkg", ".shp", ".geojson"]
GRID = [(x, y, x + 10, y + 10) for y in range(5, 200, 20) for x in range(5, 200, 20)]
PLOT = [box for box in GRID if max(box) < 80]


def write_csv(path, boxes, scores=None, image="a.tif", sources=None):
    columns = {"score": scores, "source": sources}
    columns = {name: values for name, values in columns.items() if values}
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "xmin", "ymin", "xmax", "ymax", *columns])
        images = [image] * len(boxes) if isinstance(image, str) else image
        for name, box, *values in zip(images, boxes, *columns.values(), strict=True):
            writer.writerow([name, "ship", *box, *values])
    return path


def write_layer(path, boxes_px):
    shapes = shapely.transform(
        shapely.box(*np.array(boxes_px).T), lambda xy: xy * (0.5, -0.5) + (NORTH_UP.c, NORTH_UP.f)
    )
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], crs=UTM, geometry_type="Polygon")
    return path


def run_evaluate(cli, detections, truth, *arguments):
    return cli(
        "evaluate", "--detections", detections, "--truth", truth, "--protocol", "voc12", "--json", *arguments
    )


def get_metrics(result, *keys):
    return [result.json["metrics"]["all"][key] for key in keys]


@pytest.fixture
def model(cli, monkeypatch):
    use_detector(monkeypatch, StubDetector())
    return make_model()


def test_ground_truth_of_one_plot_is_refused_and_is_scored_within_its_aoi(cli):
    write_scene("a.tif", (200, 200), [])
    files = write_csv("found.csv", GRID, [0.9] * 100), write_csv("truth.csv", PLOT)
    refused = run_evaluate(cli, *files)
    assert (
        refused.exit_code == 2 and "84 confident detections" in refused.stderr and "--aoi" in refused.stderr
    )
    within = run_evaluate(
        cli, *files, "--aoi", write_layer("plot.gpkg", [(0, 0, 80, 80)]), "--images", "a.tif"
    )
    assert get_metrics(within, "precision", "recall", "objects") == [1, 1, 16]
    assert get_metrics(run_evaluate(cli, *files, "--complete-truth"), "precision") == [0.16]


def test_ground_truth_of_two_distant_plots_is_refused(cli):
    plots = [box for box in GRID if max(box) < 60 or min(box) > 140]
    result = run_evaluate(cli, write_csv("found.csv", GRID, [0.9] * 100), write_csv("truth.csv", plots))
    assert result.exit_code == 2
    assert "82 confident detections" in result.stderr


def test_clustered_objects_with_weaker_false_positives_are_not_refused(cli):
    scores = [0.9 if box in PLOT else 0.6 for box in GRID]
    result = run_evaluate(cli, write_csv("found.csv", GRID, scores), write_csv("truth.csv", PLOT))
    assert get_metrics(result, "ap50", "precision") == [1, 0.16]


def test_ground_truth_of_one_scene_among_many_is_refused(cli):
    images = [f"{name}.tif" for name in "abcd" for _ in PLOT]
    result = run_evaluate(
        cli, write_csv("found.csv", PLOT * 4, [0.9] * 64, images), write_csv("truth.csv", PLOT)
    )
    assert result.exit_code == 2 and "48 confident detections" in result.stderr
    write_scene("a.tif", (200, 200), [])
    assert get_metrics(run_evaluate(cli, "found.csv", "truth.csv", "--images", "a.tif"), "precision") == [1]


def test_a_pair_across_the_border_of_the_aoi_follows_its_object(cli):
    write_scene("a.tif", (200, 200), [])
    objects = [(39, 0, 59, 20), (41, 30, 61, 50), (150, 0, 170, 20)]  # centred inside, outside and outside
    detections = [(41, 0, 61, 20), (39, 30, 59, 50), (100, 100, 120, 120), (0, 60, 20, 80)]
    files = write_csv("found.csv", detections, [0.9, 0.8, 0.7, 0.6]), write_csv("truth.csv", objects)
    result = run_evaluate(
        cli, *files, "--aoi", write_layer("plot.gpkg", [(0, 0, 50, 200)]), "--images", "a.tif"
    )
    assert get_metrics(result, "objects", "recall", "precision") == [1, 1, 0.5]


@pytest.mark.parametrize(("output_count", "ap50"), [(0, 0), (1, 0.5), (2, 1)])
def test_examples_and_their_objects_are_not_scored(cli, output_count, ap50):
    sources = ["example"] * 4 + ["model"] * output_count
    detections = write_csv(
        "found.csv", GRID[: len(sources)], [1] * 4 + [0.9, 0.8][:output_count], sources=sources
    )
    result = run_evaluate(cli, detections, write_csv("truth.csv", GRID[:6]))
    assert get_metrics(result, "ap50", "objects") == [ap50, 2]
    assert "4 examples given to find" in result.stderr


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_cut_at_a_threshold_is_scored_by_its_full_list_or_names_the_cutoff(cli, model, suffix):
    write_scene(
        "a.tif", (200, 200), [(*box, 0, score) for box, score in zip(GRID, (90, 70, 30, 20), strict=False)]
    )
    assert cli("predict", "a.tif", "--min-score", 0.6, "-o", f"found{suffix}").path
    files = f"found{suffix}", write_csv("truth.csv", GRID[:4])
    own = run_evaluate(cli, *files)
    assert [*get_metrics(own, "ap50", "recall"), own.json["metrics"]["min_score"]] == [1, 0.5, 0.6]
    foreign = run_evaluate(cli, *files, "--images", "a.tif", "-w", "other")
    assert get_metrics(foreign, "ap50") == [0.5] and "cut at a score of 0.7" in foreign.stderr
    assert "cut at a score of 0.7" in Path(foreign.json["artifact"], "report.html").read_text()


def test_an_edited_output_is_scored_as_it_is(cli, model):
    write_scene("a.tif", (200, 200), [(*GRID[0], 0, 90), (*GRID[1], 0, 80)])
    assert cli("predict", "a.tif", "-o", "found.csv").path
    Path("found.csv").write_text("\n".join(Path("found.csv").read_text().splitlines()[:2]))
    assert get_metrics(run_evaluate(cli, "found.csv", write_csv("truth.csv", GRID[:2])), "ap50") == [0.5]


@pytest.mark.parametrize("workspace", ["fsodkit-workspace", "other"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_score_for_repeated_and_unusual_names(cli, model, suffix, workspace):
    names = ["north/DJI_0001.tif", "south/DJI_0001.tif", "south/12:30.tif"]
    for index, name in enumerate(names):
        Path(name).parent.mkdir(exist_ok=True)
        write_scene(
            name, (200, 200), [(*GRID[index], 0, 90 - index)], Affine.translation(1000 * index, 0) @ NORTH_UP
        )
    assert cli("predict", "north", "south", "--min-score", 0, "-o", f"found{suffix}").path
    images = ("--images", "north", "--images", "south") if suffix not in (".csv", ".json") else ()
    result = run_evaluate(
        cli, f"found{suffix}", write_csv("truth.csv", GRID[:3], image=names), *images, "-w", workspace
    )
    assert get_metrics(result, "ap50", "precision", "objects") == [1, 1, 3]


def test_a_label_in_a_contradicting_directory_is_no_match(cli):
    detections = write_csv("found.csv", GRID[:2], [0.9, 0.8], ["south/DJI_0001.tif", "south/DJI_0002.tif"])
    truth = write_csv("truth.csv", [GRID[0], GRID[5]], image=["north/DJI_0001.tif", "south/DJI_0002.tif"])
    assert get_metrics(run_evaluate(cli, detections, truth), "ap50") == [0]


def test_an_artifact_needs_no_images_for_layers(cli, model):
    write_scene("a.tif", (200, 200), [(*GRID[0], 0, 90), (*GRID[1], 0, 20), (*GRID[99], 0, 95)])
    path = cli("predict", "a.tif", "--tag", "best").path
    layers = write_layer("truth.gpkg", GRID[:2]), "--aoi", write_layer("plot.gpkg", [(0, 0, 80, 80)])
    for reference in ("detections:v1", "detections:best", path):
        result = run_evaluate(cli, reference, write_csv("truth.csv", GRID[:2]), *layers[1:])
        assert get_metrics(result, "ap50", "recall") == [1, 0.5]
    assert get_metrics(run_evaluate(cli, "detections:v1", *layers), "ap50", "objects") == [1, 2]
    assert "not detections" in run_evaluate(cli, "model:v1", "truth.csv").stderr


@pytest.fixture
def prepare_splits(cli, monkeypatch):
    use_detector(monkeypatch, StubDetector())
    write_scene("a.tif", (200, 200), [(*GRID[0], 0, 90), (*GRID[9], 0, 40)])
    write_scene("b.tif", (200, 100), [(*GRID[1], 0, 90)], Affine.translation(1000, 0) @ NORTH_UP)
    write_csv("labels.csv", [GRID[0], GRID[9], GRID[1]], image=["a.tif", "a.tif", "b.tif"])

    def run(test_scene):
        test_list = Path(f"{test_scene}.txt")
        test_list.write_text(test_scene)
        return cli(
            "prepare-splits", "a.tif", "b.tif", "--labels", "labels.csv", "--test-list", test_list
        ).path

    return run


def test_repeated_models_are_compared_side_by_side(cli, prepare_splits):
    splits = prepare_splits("a.tif")
    make_model(splits, classes=CLASSES[:1], min_score=0.5)
    make_model(splits, classes=CLASSES[:1], min_score=0.3)
    models = ("--model", "model:v1", "--model", "model:v2")
    result = cli("evaluate", *models, "--json", "--fail-under", "all.recall=0.9")
    recalls = {item["name"]: item["metrics"]["all"]["recall"] for item in result.json["evaluations"]}
    assert recalls == {"model:v1": 0.5, "model:v2": 1}
    assert ["all", "recall", "50.0", "100.0"] in [line.split() for line in result.stderr.splitlines()]
    assert result.exit_code == 3 and "for model:v1: all.recall is 0.5" in result.stderr
    assert [Path(line).name for line in cli("evaluate", *models).stdout.splitlines()] == ["v1", "v2"]

    make_model(prepare_splits("b.tif"), classes=CLASSES[:1])
    refused = cli("evaluate", *models, "--model", "model:v3")
    assert refused.exit_code == 2 and "different test sets" in refused.stderr


def test_a_model_is_scored_within_an_aoi(cli, prepare_splits):
    make_model(prepare_splits("a.tif"), classes=CLASSES[:1])
    assert get_metrics(cli("evaluate", "--json"), "objects", "recall") == [2, 0.5]
    within = cli("evaluate", "--json", "--aoi", write_layer("plot.gpkg", [(0, 0, 80, 80)]))
    assert get_metrics(within, "objects", "recall") == [1, 1]


@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
def test_the_coco_ignore_key_counts_as_in_the_reference(cli, engine):
    """pycocotools overwrites `ignore` with `iscrowd`, so the second object is a false negative."""
    annotations = [
        {"id": i, "image_id": 1, "category_id": 1, "bbox": [30 * i, 0, 10, 10], "ignore": i - 1}
        for i in (1, 2)
    ]
    images = [{"id": 1, "file_name": "a.png"}]
    Path("truth.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]})
    )
    Path("found.json").write_text(json.dumps([annotations[0] | {"score": 0.9, "ignore": 0}]))
    result = run_evaluate(cli, "found.json", "truth.json", "--protocol", "coco", "--engine", engine)
    assert get_metrics(result, "ap50") == [pytest.approx(51 / 101)]
