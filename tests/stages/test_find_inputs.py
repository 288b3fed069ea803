"""`find` with complete areas and points, through the command line."""

import csv

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio import Affine

from fsodkit.artifacts.store import Workspace
from fsodkit.data import point_examples
from fsodkit.data.examples import read_rejects
from fsodkit.data.finetune_data import FewShotData
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_layout
from tests.stages.test_find import get_object_boxes, read_xmins_and_scores, run_find, write_layer
from tests.stub_detector import FixedDetector, write_scene
from tests.stub_segmenter import StubSegmenter

__all__ = ["run_find"]


@pytest.fixture
def sampled_windows(monkeypatch):
    windows = []
    sample_windows = FewShotData.sample_windows

    def record_windows(*args):
        windows[:] = sample_windows(*args)
        return list(windows)

    monkeypatch.setattr(FewShotData, "sample_windows", record_windows)
    return windows


def test_detections_in_a_complete_area_are_removed(run_find, tmp_path):
    def find_objects(*areas):
        write_layer(tmp_path / "checked.gpkg", areas)
        assert run_find("--complete", "checked.gpkg", "--min-score", 0, "-o", "found.csv").path
        (tmp_path / "checked.gpkg").unlink()
        return [xmin for xmin, _ in read_xmins_and_scores(tmp_path / "found.csv")]

    # The hole holds the centre of the object at 400. The centre of that at 500 is beyond the edge.
    assert find_objects(shapely.box(180, 0, 515, 160) - shapely.box(415, 60, 430, 80)) == [100, 200, 400, 500]
    assert find_objects(shapely.box(390, 0, 460, 160)) == [100, 200, 300, 500]
    assert find_objects() == [100, 200, 300, 400, 500]


def test_complete_area_reaches_training_in_model_pixels(run_find, tmp_path, sampled_windows):
    write_scene(tmp_path / "other.tif", (200, 100), [(20, 20, 42, 42, 0, 90)])
    examples = write_layer(tmp_path / "one.gpkg", [shapely.box(20, 20, 42, 42)])
    complete = write_layer(tmp_path / "checked.gpkg", [shapely.box(10, -50, 90, 60)])
    assert run_find("--complete", complete, scene="other.tif", examples=examples).path
    (window,) = sampled_windows
    scale = window.width / 200
    assert window.complete_area.compute_bounds() / scale == pytest.approx(
        np.array([[10, 0, 90, 60]]), abs=0.5
    )


def test_truncated_example_in_a_complete_area_is_written(run_find, tmp_path):
    examples = write_layer(tmp_path / "edge.gpkg", [*get_object_boxes(0), shapely.box(635, 20, 679, 64)])
    complete = write_layer(tmp_path / "checked.gpkg", [shapely.box(160, 0, 700, 160)])
    assert run_find("--complete", complete, "-o", "found.csv", examples=examples).path
    assert read_xmins_and_scores(tmp_path / "found.csv") == [(100, 1), (635, 1)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([shapely.box(5000, 0, 5040, 40)], "checked.gpkg miss the image"),
        ([shapely.Point(120, 70)], "Give --complete polygons"),
        (None, "checked.gpkg: no such file"),
    ],
)
def test_unusable_complete_areas_exit_2(run_find, tmp_path, shapes, message):
    if shapes:
        write_layer(tmp_path / "checked.gpkg", shapes)
    result = run_find("--complete", "checked.gpkg")
    assert result.exit_code == 2 and message in result.stderr, result.stderr


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        columns = ("xmin_px", "ymin_px", "xmax_px", "ymax_px")
        return [
            (row["source"], *(round(float(row[name])) for name in columns)) for row in csv.DictReader(file)
        ]


@pytest.fixture
def stub_segmenter(monkeypatch):
    monkeypatch.setattr(point_examples, "Segmenter", lambda *_: StubSegmenter())


@pytest.mark.parametrize("size", ["20", "10 M"])
def test_points_take_the_object_size_and_replace_their_detections(run_find, tmp_path, size):
    shapes = [shapely.MultiPoint([(120, 70), (635, 70)]), *get_object_boxes(1), shapely.Point(20, 20)]
    examples = write_layer(tmp_path / "points.gpkg", [*shapes, shapely.box(430, 9, 430, 9)])
    (tmp_path / "wrong.csv").write_text("X;Y\n303;55\n240;90\n")
    result = run_find("--object-size", size, "--rejects", "wrong.csv", "-o", "found.csv", examples=examples)
    *example_rows, model_row = sorted(read_rows(tmp_path / "found.csv"))
    assert model_row == pytest.approx(("model", 400, 50, 444, 94), abs=1)
    assert example_rows == [
        ("example", 110, 60, 130, 80),
        ("example", 200, 50, 244, 94),
        ("example", 625, 60, 640, 80),
    ]
    assert "lying on nodata: 1" in result.stderr and "which overrules them: 1" in result.stderr


def test_point_reject_removes_the_nearest_confident_detection(run_find, tmp_path):
    boxes = np.float32([[300, 50, 344, 94], [325, 50, 369, 94], [326, 66, 338, 78]])
    run_find.detect = FixedDetector(boxes, [0.875, 0.75, 0.125])
    rejects = write_layer(tmp_path / "wrong.gpkg", [shapely.Point(332, 72)])
    assert run_find("--rejects", rejects, "--min-score", 0.5, "-o", "found.csv").path
    assert read_xmins_and_scores(tmp_path / "found.csv") == [(100, 1), (200, 1), (325, 0.75)]
    assert read_rejects(Workspace.open(None).resolve("splits:v1", (), hint="")).boxes.tolist() == [
        [310, 50, 354, 94]
    ]


def test_points_are_segmented_and_a_failed_mask_takes_the_median_size(run_find, tmp_path, stub_segmenter):
    (tmp_path / "points.csv").write_text("x,y\n120,70\n225,74\n322,72\n580,120\n")
    result = run_find("-o", "found.csv", examples="points.csv")
    rows = read_rows(tmp_path / "found.csv")
    expected = [  # the 44 px masks have a margin of 3 px
        (97, 47, 147, 97),
        (197, 47, 247, 97),
        (297, 47, 347, 97),
        (555, 95, 605, 145),
        (400, 50, 444, 94),
    ]
    assert [row[0] for row in rows] == ["example"] * 4 + ["model"]
    assert np.array([row[1:] for row in rows]) == pytest.approx(np.array(expected), abs=2)
    assert "no usable mask, given their class's median size: 1" in result.stderr


def test_training_continues_with_a_warning_if_the_segmenter_cannot_be_loaded(run_find, tmp_path):
    (tmp_path / "empty.safetensors").touch()
    result = run_find("--set", "finetune.segmenter=empty.safetensors")
    assert result.path and "Training continues with boxes alone" in result.stderr


@pytest.mark.parametrize(
    ("scene", "args", "message"),
    [
        ("scene.tif", (), "found no object at the points of class 'object'"),
        ("scene.tif", ("--object-size", "0.5m"), "0.5m is 1 px"),
        ("scene.tif", ("--object-size", "-3"), "expected a positive distance"),
        ("photo.png", ("--object-size", "5m"), "photo.png has no georeference"),
    ],
)
def test_points_of_unknown_size_exit_2(run_find, tmp_path, stub_segmenter, scene, args, message):
    Image.open(tmp_path / "scene.tif").save(tmp_path / "photo.png")
    (tmp_path / "points.csv").write_text("x,y\n580,120\n")
    result = run_find(*args, scene=scene, examples="points.csv")
    assert result.exit_code == 2 and message in result.stderr, result.stderr


@pytest.mark.parametrize(("polygon_count", "expected"), [(0, {"boat": 1, "camp": 2}), (1, {"boat": 2})])
def test_kml_pins_beside_polygons_must_be_named_for_their_class(tmp_path, polygon_count, expected):
    scene = write_scene(tmp_path / "scene.tif", (99, 99), [], Affine(1e-5, 0, 3, 0, -1e-5, 45), "EPSG:4326")
    point = "<Point><coordinates>3.0005,44.9995</coordinates></Point>"
    ring = "<LinearRing><coordinates>3,45 3.0002,45 3.0002,44.9998 3,45</coordinates></LinearRing>"
    shapes = [("boat", f"<Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon>")] * polygon_count
    shapes += [("boat", point), ("camp", point), ("camp", point)]
    placemarks = "".join(f"<Placemark><name>{name}</name>{shape}</Placemark>" for name, shape in shapes)
    (tmp_path / "pins.kml").write_text(f"<kml><Document>{placemarks}</Document></kml>")
    dataset = read_layout(discover_layout([scene], tmp_path / "pins.kml"), keep_points=True).dataset
    assert dataset.instances.count_by_class(dataset.classes) == expected
