"""`find` through the command line. Its model trains for a few steps; a stub then runs the inference."""

import csv
import json

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image

from fsodkit.formats.labels import read_labels
from fsodkit.stages.find import warn_of_poor_evidence
from fsodkit.structures.instances import Origin
from fsodkit.training import loop
from tests.stub_detector import NORTH_UP, UTM, FixedDetector, StubDetector, write_scene

QUICK_ARGS = (
    "--steps",
    2,
    "--set",
    "finetune.crop=96",
    "--set",
    "finetune.mining_rounds=1",
    "--set",
    "finetune.segmenter=none",
    "--set",
    f"finetune.object_px={44 / 1.3}",  # small imagery gets 1.3 times this, so a 44 px object has scale 1
)
SCORES = (90, 90, 95, 85, 20)
OBJECTS = [(100 + 100 * i, 50, 144 + 100 * i, 94, 0, score) for i, score in enumerate(SCORES)]


def write_layer(path, shapes_px, labels=None):
    shapes = shapely.transform(
        np.array(shapes_px, object), lambda xy: xy * (0.5, -0.5) + (NORTH_UP.c, NORTH_UP.f)
    )
    fields = {"label": np.array(labels, object)} if labels else {}
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), [*fields.values()], [*fields], crs=UTM, geometry_type="Unknown"
    )
    return path


def get_object_boxes(*rows):
    return [shapely.box(*OBJECTS[row][:4]) for row in rows]


def read_xmins_and_scores(path):
    with path.open(encoding="utf-8-sig") as file:
        return [(float(row["xmin_px"]), float(row["score"])) for row in csv.DictReader(file)]


@pytest.fixture
def run_find(cli, tmp_path, tiny_weights, monkeypatch):
    write_scene(tmp_path / "scene.tif", (640, 160), OBJECTS, border_px=60)
    write_layer(tmp_path / "boxes.gpkg", get_object_boxes(0, 1), ["boat", "Boat"])

    def run(*args, examples="boxes.gpkg", scene="scene.tif"):
        return cli("find", scene, "--examples", examples, "--backbone", tiny_weights, *QUICK_ARGS, *args)

    run.detect = StubDetector()
    monkeypatch.setattr("fsodkit.inference.model_loader.load_runner", lambda *_: run.detect)
    return run


def test_output_has_each_example_once_and_new_detections(run_find, cli, tmp_path):
    result = run_find("-o", "found.gpkg", "--json")
    _, _, shapes, (labels, scores, _, sources, *_) = pyogrio.raw.read(tmp_path / "found.gpkg")
    assert shapely.bounds(shapely.from_wkb(shapes))[:, 0].tolist() == [500_050, 500_100, 500_150, 500_200]
    assert (set(labels), scores.tolist()) == ({"Boat"}, [1, 1, 0.95, 0.85])
    assert sources.tolist() == ["example", "example", "model", "model"]
    assert result.json["summary"]["objects"] == {"Boat": 4} and "Boat: 4" in result.stderr
    assert np.ptp(Image.open(result.json["preview"])) > 200
    assert cli("predict", "scene.tif", "--min-score", 0, "-o", "again.csv").path
    assert len(read_xmins_and_scores(tmp_path / "again.csv")) == 5


def test_every_output_format_marks_the_examples(run_find, tmp_path):
    for suffix in ("csv", "json", "gpkg", "shp", "geojson"):
        assert run_find("-o", f"found.{suffix}").path
        flags = read_labels(["scene.tif"], f"found.{suffix}").dataset.instances.origin == Origin.EXAMPLE
        assert flags.tolist() == [True, True, False, False]
    assert ",ymax_px,source,length_m," in (tmp_path / "found.csv").read_text()
    result = run_find("-o", "again.csv", examples="found.gpkg")
    assert "(source = model), taken as examples: 2" in result.stderr
    assert (read_labels((), "again.csv").dataset.instances.origin == Origin.EXAMPLE).tolist() == [True] * 4


def test_example_outlines_are_output_as_drawn(run_find, tmp_path):
    outlines = [box.centroid.buffer(22, quad_segs=2) for box in get_object_boxes(0, 1)]
    examples = write_layer(tmp_path / "outlines.gpkg", outlines)
    assert run_find("--geometry", "polygon", "--min-score", 1, "-o", "found.csv", examples=examples).path
    with (tmp_path / "found.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["geometry_source"] for row in rows] == ["example"] * 2
    assert (
        shapely.hausdorff_distance(shapely.from_wkt([row["wkt_px"] for row in rows]), outlines).max() < 0.01
    )


def test_duplicate_scene_does_not_duplicate_examples(run_find, tmp_path):
    (tmp_path / "project").mkdir()
    for name in ("ortho.tif", "ortho.original.tif"):
        (tmp_path / "scene.tif").copy(tmp_path / "project" / name)
    result = run_find(
        "--rejects",
        write_layer(tmp_path / "wrong.gpkg", get_object_boxes(2)),
        "-o",
        "found.csv",
        scene="project",
    )
    assert "2 of Boat" in result.stderr
    assert read_xmins_and_scores(tmp_path / "found.csv") == [(100, 1), (200, 1), (400, 0.85)]


def test_changing_min_score_or_aoi_reuses_the_model(run_find, tmp_path):
    assert run_find().path and len(run_find.detect.sizes) == 1
    assert run_find("--min-score", 0, "-o", "all.csv", "--json").json["summary"]["objects"] == {"Boat": 5}
    assert len(run_find.detect.sizes) == 1
    assert [score for _, score in read_xmins_and_scores(tmp_path / "all.csv")] == [1, 1, 0.95, 0.85, 0.2]
    assert run_find(
        "--aoi", write_layer(tmp_path / "aoi.gpkg", [shapely.box(190, 0, 380, 160)]), "-o", "part.csv"
    ).path
    assert read_xmins_and_scores(tmp_path / "part.csv") == [(200, 1), (300, 0.95)]
    assert [path.name for path in (tmp_path / "fsodkit-workspace" / "model").iterdir()] == ["v1"]


def test_rejects_are_removed_unless_they_overlap_an_example(run_find, tmp_path):
    result = run_find(
        "--rejects", write_layer(tmp_path / "wrong.gpkg", get_object_boxes(1, 2)), "-o", "found.csv"
    )
    assert read_xmins_and_scores(tmp_path / "found.csv") == [(100, 1), (200, 1), (400, 0.85)]
    assert "Rejects that lie on an example, which overrules them: 1" in result.stderr


@pytest.mark.parametrize(("size", "scale"), [(10, 3), (22, 2), (440, 0.1)])
def test_model_scale_depends_on_example_size(run_find, tmp_path, size, scale):
    write_scene(tmp_path / "other.tif", (2 * size + 60, size + 60), [(20, 20, 20 + size, 20 + size, 0, 90)])
    examples = write_layer(tmp_path / "one.gpkg", [shapely.box(20, 20, 20 + size, 20 + size)])
    assert run_find(scene="other.tif", examples=examples).path
    assert json.loads((tmp_path / "fsodkit-workspace/model/v1/model.json").read_text())["scale"] == scale
    assert run_find.detect.sizes == [(round(scale * (2 * size + 60)), round(scale * (size + 60)))]


def test_initial_model_is_used_only_if_requested(run_find, cli, tmp_path):
    assert run_find().path and run_find("--seed", 1).path
    assert cli("find", "scene.tif", "--examples", "boxes.gpkg", *QUICK_ARGS, "--model", "model:v1").path
    manifests = [tmp_path / f"fsodkit-workspace/model/v{n}/manifest.json" for n in (2, 3)]
    assert ["model" in json.loads(path.read_text())["inputs"] for path in manifests] == [False, True]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([shapely.box(5000, 0, 5040, 40)], "miss the image"),
        ([shapely.box(5, 5, 45, 45)], "was dropped for lying on nodata"),
        ([shapely.box(120, 70, 121.5, 71.5)], "was dropped for being under 2 px across"),
        ([], "holds no example"),
        ([shapely.LineString([(120, 70), (140, 70)])], "contains only lines"),
    ],
)
def test_unusable_examples_exit_2(run_find, tmp_path, shapes, message):
    result = run_find(examples=write_layer(tmp_path / "bad.gpkg", shapes))
    assert result.exit_code == 2 and message in result.stderr, result.stderr


def test_example_on_nodata_is_dropped_with_a_warning(run_find, tmp_path):
    result = run_find(
        "-o",
        "found.csv",
        examples=write_layer(tmp_path / "some.gpkg", [*get_object_boxes(0), shapely.box(5, 5, 45, 45)]),
    )
    assert "Examples dropped for lying on nodata: 1" in result.stderr
    assert read_xmins_and_scores(tmp_path / "found.csv")[0] == (100, 1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("-o", "boxes.gpkg", "--overwrite"), "this is an input"),
        (("-o", "found.kml"), "unsupported output suffix"),
        (("--aoi", "nowhere.gpkg"), "nowhere.gpkg"),
        (("--rejects", "nowhere.gpkg"), "nowhere.gpkg"),
    ],
)
def test_invalid_paths_fail_before_training(run_find, tmp_path, args, message):
    result = run_find(*args)
    assert result.exit_code == 2 and message in result.stderr, result.stderr
    assert not (tmp_path / "fsodkit-workspace" / "model").exists()


def test_detection_adjacent_to_an_example_is_kept(run_find, tmp_path):
    box = np.float32([[100, 50, 144, 94], [110, 50, 154, 94]])  # IoU 0.63
    run_find.detect = FixedDetector(box, [0.75, 0.875])
    assert run_find("-o", "found.csv").path
    assert read_xmins_and_scores(tmp_path / "found.csv") == [(100, 1), (200, 1), (110, 0.875)]


def test_truncated_example_is_excluded_from_shots(run_find, tmp_path):
    shapes = [*get_object_boxes(0), shapely.box(637, 20, 681, 64), shapely.box(639.7, 90, 680, 130)]
    result = run_find("--json", examples=write_layer(tmp_path / "edge.gpkg", shapes))
    assert "cut by the edge of their scene: 1" in result.stderr and "under 2 px across: 1" in result.stderr
    assert len((tmp_path / "fsodkit-workspace/model/v1/shots.csv").read_text().splitlines()) == 2


def test_pixel_layer_is_matched_to_its_image_by_name(run_find, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "ab":
        Image.open(tmp_path / "scene.tif").save(tmp_path / "photos" / f"{name}.png")
    for name in ("drawn", "b"):
        (tmp_path / f"{name}.geojson").write_text(shapely.to_geojson(get_object_boxes(0)[0]))
    assert "Name the layer after its image" in run_find(scene="photos", examples="drawn.geojson").stderr
    result = run_find("-o", "found.csv", scene="photos", examples="b.geojson")
    rows = csv.DictReader((tmp_path / "found.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["image"][-5:] for row in rows if float(row["score"]) == 1] == ["b.png"]
    assert "no objects" not in result.stderr


def test_an_interrupted_find_resumes_to_the_same_model(run_find, tmp_path, monkeypatch):
    assert run_find("--steps", 4, "-w", "uninterrupted").path
    original_step = loop.Trainer.run_step
    step_indices = []

    def step(*args):
        step_indices.append(args[-1])
        if step_indices == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return original_step(*args)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Trainer, "run_step", step)
    assert run_find("--steps", 4, "-w", "interrupted").exit_code == 130
    assert run_find("--steps", 4, "-w", "interrupted").path and step_indices == [0, 1, 2, 3, 3]
    first, second = (
        tmp_path / name / "model/v1/weights.safetensors" for name in ("uninterrupted", "interrupted")
    )
    assert first.read_bytes() == second.read_bytes()


def test_ttl_refuses_to_stream_a_dense_model(run_find, cli):
    assert run_find().path
    result = cli("ttl", "scene.tif", "--model", "model:v1", "--mode", "stream")
    assert result.exit_code == 2 and "Omit --mode stream" in result.stderr


def test_poor_evidence_is_reported_for_its_class_only(caplog):
    warn_of_poor_evidence({"boat": 0.9, "car": 0.2})
    (message,) = caplog.messages
    assert "for car is poor: only 20%" in message and "--complete" in message
