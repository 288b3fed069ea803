"""`--geometry` through the command line and the API. Stubs detect and segment, except in one test."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import features, warp
from rasterio.transform import Affine
from shapely.affinity import rotate

import fsodkit
from fsodkit.detector.segmenter import Masks
from fsodkit.formats.labels import read_labels
from fsodkit.inference import checkpoint, shapes
from fsodkit.inference.polygonization import extract_polygon, fit_rectangles
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.geometry import GeometrySettings
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances, Origin, ShapeSource
from fsodkit.structures.shapely_conversion import convert_from_shapely
from fsodkit.structures.shapes import build_shapes
from tests.stub_detector import NORTH_UP, UTM, FixedDetector, StubDetector, make_model, use_detector

BOAT = rotate(shapely.box(30, 52, 110, 68), 30)
COURTYARD = shapely.box(160, 30, 220, 90) - shapely.box(180, 50, 200, 70)
FAINT_BOAT = rotate(shapely.box(260, 52, 320, 68), -60)


def paint_scene(path, polygons, scores=None, size=(400, 120), transform=NORTH_UP, crs=UTM):
    """Write a scene in which `StubDetector` detects `polygons`, with percent `scores`."""
    ids = features.rasterize(zip(polygons, range(2, 256), strict=False), size[::-1], dtype="uint8")
    percents = np.array([1, 1, *(scores or [90] * len(polygons))])
    with rasterio.open(path, "w", "GTiff", *size, 3, dtype="uint8", crs=crs, transform=transform) as raster:
        raster.write(np.uint8([np.where(ids, 255, 1), percents[ids], ids]))


class StubSegmenter:
    """Its mask is what is painted around the box. It counts its prompts."""

    def __init__(self):
        self.prompt_count = 0

    def segment_boxes(self, images, boxes, image_indices):
        for index, (box, image_index) in enumerate(zip(boxes, image_indices, strict=True)):
            self.prompt_count += 1
            window = (
                (box + np.array([-4, -4, 4, 4])).clip(0, np.tile(images.sizes[image_index], 2)).astype(int)
            )
            logits = images.read(image_index, window, (128, 128))[..., 0].astype(np.float32) - 128
            yield Masks(np.array([index]), logits[None, None], window[None].astype(float), np.ones((1, 1)))


class OrientedStubDetector(StubDetector):
    """Also gives the minimum rectangle of each painted object's visible part."""

    def predict_image(self, image):
        prediction = super().predict_image(image)
        ids = np.where(image[..., 0] >= 254, image[..., 2], 0)
        points = [shapely.multipoints(np.argwhere(ids == id)[:, ::-1] + 0.5) for id in np.unique(ids)[1:]]
        padded = shapely.buffer(np.array(points, object), 0.1, cap_style="square")
        polygons = convert_from_shapely(shapely.oriented_envelope(padded))
        return prediction._replace(detections=replace(prediction.detections, polygons=polygons))


@pytest.fixture
def scene(cli, monkeypatch):
    make_model()
    paint_scene("scene.tif", [BOAT, COURTYARD, FAINT_BOAT], [90, 80, 20])
    use_detector(monkeypatch, StubDetector())


@pytest.fixture
def segmenter(scene, monkeypatch):
    stub = StubSegmenter()
    monkeypatch.setattr(shapes.ShapeFitter, "segmenter", stub)
    return stub


def predict_rows(cli, *arguments, image="scene.tif"):
    assert cli("predict", image, "-o", "found.csv", *arguments).path
    with Path("found.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def parse_shapes(rows):
    return shapely.from_wkt([row["wkt_px"] for row in rows])


def compute_iou(first, second):
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def test_published_segmenter_gives_oriented_boxes_in_metres(cli, scene):
    boat, _ = predict_rows(cli, "--geometry", "oriented")
    assert list(boat)[7:] == [
        *("geometry_source", "wkt_px", "length_m", "width_m", "area_m2", "angle_deg", "longitude", "latitude")
    ]
    assert boat["geometry_source"] == "segmenter"
    measurements = [float(boat[key]) for key in ("length_m", "width_m", "angle_deg")]
    assert measurements == pytest.approx([40, 8, 120], abs=1.5)


@pytest.mark.parametrize("suffix", ["csv", "json", "gpkg", "shp", "geojson"])
@pytest.mark.parametrize("geometry", ["oriented", "polygon"])
def test_every_format_returns_the_shapes_when_read(cli, segmenter, geometry, suffix):
    assert cli("predict", "scene.tif", "--geometry", geometry, "-o", f"found.{suffix}").path
    found = build_shapes(read_labels(["scene.tif"], f"found.{suffix}").dataset.instances)
    expected = [BOAT, COURTYARD if geometry == "polygon" else COURTYARD.envelope]
    assert compute_iou(found, expected).min() > 0.9
    assert shapely.get_num_coordinates(found).max() <= (5 if geometry == "oriented" else 50)


def test_only_output_detections_are_segmented_until_evaluate_needs_the_rest(cli, segmenter):
    assert len(predict_rows(cli, "--geometry", "oriented")) == segmenter.prompt_count == 2
    assert cli("predict", "scene.tif", "--geometry", "oriented", "-o", "found.gpkg", "--json").json["reused"]
    truth = "".join(f'scene.tif,ship,"{shape.wkt}"\n' for shape in (BOAT, COURTYARD, FAINT_BOAT))
    Path("truth.csv").write_text(f"image,label,wkt_px\n{truth}")
    flags = ("--truth", "truth.csv", "--images", "scene.tif", "--geometry", "oriented", "--json")
    result = cli("evaluate", "--detections", "found.csv", *flags).json
    assert (result["metrics"]["all"]["ap75"], segmenter.prompt_count) == (1, 3)
    assert Path(result["artifact"], "report.html").read_text().count('<path class="found"') == 3

    predict_rows(cli)
    as_boxes = cli("evaluate", "--detections", "found.csv", *flags)
    assert as_boxes.json["metrics"]["all"]["recall"] == 1 / 3
    assert "detections are all axis-aligned boxes" in as_boxes.stderr


def test_model_is_scored_on_the_polygons_of_its_test_set(cli, segmenter):
    paint_scene("train.tif", [BOAT], transform=Affine.translation(5000, 0) @ NORTH_UP)
    labels = [("train.tif", BOAT), ("scene.tif", BOAT), ("scene.tif", rotate(FAINT_BOAT, 120))]
    rows = "".join(f'{image},ship,"{shape.wkt}"\n' for image, shape in labels)
    Path("labels.csv").write_text(f"image,label,wkt_px\n{rows}")
    Path("test.txt").write_text("scene.tif\n")
    splits = cli(
        "prepare-splits", "train.tif", "scene.tif", "--labels", "labels.csv", "--test-list", "test.txt"
    )
    make_model(splits.path)
    flags = ("--min-score", 0, "--json")
    for unit in ("scene", "tile"):
        results = [cli("evaluate", "--geometry", name, "--unit", unit, *flags) for name in ("box", "polygon")]
        assert [result.json["metrics"]["all"]["recall"] for result in results] == [1, 0.5]


def test_mask_that_is_empty_or_disagrees_falls_back_to_the_box(cli, segmenter, monkeypatch):
    paint_scene("scene.tif", [BOAT, shapely.box(210, 30, 220, 40)])
    boxes = [BOAT.bounds, (200, 20, 260, 80), (300, 20, 340, 60)]
    use_detector(monkeypatch, FixedDetector(boxes, [0.9, 0.8, 0.7]))
    rows = predict_rows(cli, "--geometry", "polygon")
    assert [row["geometry_source"] for row in rows] == ["segmenter", "box", "box"]
    assert shapely.equals(parse_shapes(rows)[1:], shapely.box(*np.transpose(boxes[1:]))).all()


def test_without_a_segmenter_a_shape_is_the_box(cli, segmenter):
    rows = predict_rows(cli, "--geometry", "oriented", "--segmenter", "none")
    assert {row["geometry_source"] for row in rows} == {"box"}
    assert parse_shapes(rows)[0].area == pytest.approx(BOAT.envelope.area, rel=0.1)


def test_points_are_box_centres_and_need_no_segmenter(cli, segmenter):
    assert [row["wkt_px"] for row in predict_rows(cli, "--geometry", "point")][1] == "POINT (190 60)"
    for suffix in ("gpkg", "json"):
        assert cli("predict", "scene.tif", "--geometry", "point", "-o", f"found.{suffix}").path
    metadata, _, points, _ = pyogrio.raw.read("found.gpkg")
    assert metadata["geometry_type"] == "Point"
    assert shapely.from_wkb(points[1]).coords[0] == NORTH_UP @ (190, 60)
    assert json.loads(Path("found.json").read_text())[1]["keypoints"] == [190, 60, 2]
    assert segmenter.prompt_count == 0


@pytest.mark.parametrize(
    ("crs", "linear"),
    [
        ("EPSG:32633", Affine.scale(0.25, -0.25)),  # 6° from its central meridian, so grid north is not north
        ("EPSG:32632", Affine.rotation(25) @ Affine.scale(0.25, -0.25)),
        ("EPSG:4326", Affine.scale(3e-6, -3e-6)),
        ("EPSG:3857", Affine.scale(0.5, -0.5)),
    ],
)
def test_rectangle_of_known_size_and_bearing_is_measured_on_the_ground(cli, segmenter, crs, linear):
    local_crs = "+proj=aeqd +lat_0=60 +lon_0=9 +datum=WGS84"
    (x,), (y,) = warp.transform(local_crs, crs, [0], [0])
    transform = Affine.translation(x, y) @ linear @ Affine.translation(-200, -200)
    rectangle = shapely.transform(
        rotate(shapely.box(-8, -25, 8, 25), -35),
        lambda xy: np.transpose(~transform @ np.array(warp.transform(local_crs, crs, *xy.T))),
    )
    paint_scene("scene.tif", [rectangle], size=(400, 400), transform=transform, crs=crs)
    (row,) = predict_rows(cli, "--geometry", "oriented")
    assert [float(row[key]) for key in ("length_m", "width_m", "angle_deg")] == pytest.approx(
        [50, 16, 35], abs=0.6
    )
    assert float(row["area_m2"]) == pytest.approx(800, rel=0.05)
    assert [float(row["longitude"]), float(row["latitude"])] == pytest.approx([9, 60], abs=5e-6)


def test_bearing_of_a_box_is_not_read_as_its_rotation(cli, scene):
    rows = predict_rows(cli)
    assert (rows[0]["angle_deg"], "wkt_px" in rows[0]) == ("90.0", False)
    assert read_labels((), "found.csv").dataset.instances.boxes[0, 0] == float(rows[0]["xmin_px"])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_scene_without_georeference_has_blank_measurements(cli, segmenter):
    paint_scene("photo.tif", [BOAT], transform=None, crs=None)
    assert list(predict_rows(cli, "--geometry", "oriented", image="photo.tif")[0])[-1] == "wkt_px"
    assert [row["length_m"] == "" for row in predict_rows(cli, "scene.tif", image="photo.tif")] == [
        True,
        False,
        False,
    ]


def test_learned_boxes_of_adjacent_rotated_objects_survive_seams_and_a_restart(cli, segmenter, monkeypatch):
    boats = [rotate(shapely.box(x, 84, x + 120, 96), 45) for x in range(0, 280, 20)]
    paint_scene("scene.tif", boats, size=(400, 180))
    detector = use_detector(monkeypatch, OrientedStubDetector())
    predict_image = detector.predict_image

    def interrupt_fifth_window(image):
        if len(detector.sizes) == 6:
            raise KeyboardInterrupt
        return predict_image(image)

    detector.predict_image = interrupt_fifth_window
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    flags = ("--geometry", "oriented", "--set", "window=128", "--set", "overlap=48")
    assert cli("predict", "scene.tif", *flags).exit_code == 130
    rows = predict_rows(cli, *flags, "--min-score", 0)
    found = sorted(parse_shapes(rows), key=lambda shape: shape.centroid.x)
    assert len(found) == len(boats) and compute_iou(found, boats).min() > 0.85
    assert ({row["geometry_source"] for row in rows}, segmenter.prompt_count) == ({"detector"}, 0)


@pytest.mark.parametrize("geometry", ["oriented", "polygon"])
def test_object_cut_by_two_scenes_is_one_shape_in_a_layer(cli, segmenter, geometry):
    paint_scene("left.tif", [BOAT], size=(70, 120))
    right_half = shapely.transform(BOAT, lambda xy: xy - (70, 0))
    paint_scene("right.tif", [right_half], size=(70, 120), transform=NORTH_UP @ Affine.translation(70, 0))
    assert cli("predict", "left.tif", "right.tif", "--geometry", geometry, "-o", "found.gpkg").path
    (shape,) = shapely.from_wkb(pyogrio.raw.read("found.gpkg")[2])
    assert (shape.geom_type, shape.is_valid) == ("Polygon", True)
    assert compute_iou(shapely.transform(shape, lambda xy: np.transpose(~NORTH_UP @ xy.T)), BOAT) > 0.88


def test_interrupted_segmentation_resumes(cli, segmenter, monkeypatch):
    monkeypatch.setattr(shapes, "_CHUNK_SIZE", 1)
    segment_boxes = segmenter.segment_boxes

    def interrupt_second_chunk(*arguments):
        if segmenter.prompt_count:
            segmenter.segment_boxes = segment_boxes
            raise KeyboardInterrupt
        return segment_boxes(*arguments)

    segmenter.segment_boxes = interrupt_second_chunk
    assert cli("predict", "scene.tif", "--geometry", "polygon").exit_code == 130
    assert (
        compute_iou(parse_shapes(predict_rows(cli, "--geometry", "polygon")), [BOAT, COURTYARD]).min() > 0.9
    )
    assert segmenter.prompt_count == 2


@pytest.mark.parametrize("text_format", ["dota", "yolo-obb"])
def test_text_formats_have_a_file_for_each_image(cli, segmenter, text_format):
    paint_scene("empty.tif", [])
    images = ["empty.tif", "scene.tif"]
    command = ("predict", *images, "--geometry", "polygon", "-o", "labels", "--output-format", text_format)
    assert cli(*command).path
    dataset = read_labels(images, "labels").dataset
    assert (dataset.classes[0], dataset.instances.image_indices.tolist()) == ("ship", [1, 1])
    assert dataset.instances.scores.tolist() == ([1, 1] if text_format == "dota" else [0.9, 0.8])
    assert compute_iou(build_shapes(dataset.instances), [BOAT, COURTYARD.envelope]).min() > 0.9
    Path("labels/scene.txt").write_text("edited")
    assert cli(*command).exit_code == 2
    assert Path("labels/scene.txt").read_text() == "edited"


def test_one_txt_file_is_dota_with_clockwise_corners(cli, scene, monkeypatch):
    detector = use_detector(monkeypatch, FixedDetector([(10, 20, 50, 40)], [0.9]))
    make_model(classes=("small ship",))
    assert cli("predict", "scene.tif", "-o", "scene.txt").path and detector.sizes
    expected = "50.00 20.00 50.00 40.00 10.00 40.00 10.00 20.00 small-ship 0\n"
    assert Path("scene.txt").read_text() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-o", "a.txt", "--geometry", "point"), "cannot hold points"),
        (("-o", "a.csv", "--output-format", "dota"), "needs a directory"),
        (("-o", "labels", "--output-format", "voc"), "expected dota or yolo-obb"),
        (("--output-format", "dota"), "Add -o"),
        (("--geometry", "polygon", "--segmenter", "scene.tif"), "could not be loaded"),
    ],
)
def test_invalid_options_are_refused(cli, scene, flags, message):
    result = cli("predict", "scene.tif", *flags)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())


def test_api_has_shapes_measurements_and_a_drawing(cli, segmenter):
    artifact = cli("predict", "scene.tif", "--geometry", "oriented").path
    detections = fsodkit.load_detections(artifact, min_score=0)
    assert detections.geometry_sources.tolist() == ["segmenter"] * 3
    assert compute_iou(detections.shapes[2], FAINT_BOAT) > 0.9
    assert detections.measurements["angle_deg"][[0, 2]] == pytest.approx([120, 30], abs=1)
    assert detections.__geo_interface__["features"][0]["properties"]["length_m"] == pytest.approx(40, abs=1)
    is_drawn = (np.asarray(detections[2:].draw()) != np.asarray(detections[:0].draw())).any(2)
    below_caption = shapely.points(np.argwhere(is_drawn[40:])[:, ::-1] + (0, 40))
    assert shapely.distance(below_caption, FAINT_BOAT.boundary).max() < 2.5


@pytest.mark.parametrize("geometry", ["oriented", "polygon"])
def test_examples_keep_their_outlines_and_boxes_are_segmented(segmenter, geometry):
    drawn = np.array([rotate(BOAT, 5), None, None], object)
    examples = Instances.from_boxes(
        shapely.bounds([drawn[0], COURTYARD, FAINT_BOAT]), convert_from_shapely(drawn), labels=[0, 0, 1],
        origin=Origin.EXAMPLE,
    )  # fmt: skip
    dataset = Dataset((Image("scene", "scene.tif", 400, 120),), ("a", "b"), examples)
    fitter = shapes.ShapeFitter(GeometrySettings(geometry=geometry))
    instances = fitter.add_shapes(dataset, np.ones(3, bool), InputSpec()).instances
    assert instances.shape_sources.tolist() == [
        ShapeSource.EXAMPLE,
        ShapeSource.EXAMPLE,
        ShapeSource.SEGMENTER,
    ]
    assert shapely.equals(build_shapes(instances)[:2], [drawn[0], COURTYARD.envelope]).all()


def test_rectangle_follows_the_axis_of_an_aircraft_and_the_walls_of_a_building():
    aircraft = shapely.box(-3, -30, 3, 30) | shapely.box(-25, -9, 25, -3)
    building = shapely.box(0, 0, 40, 40) - shapely.box(15, 15, 40, 40)
    rotated = np.array([rotate(shape, 21, (0, 0)) for shape in (aircraft, building)])
    expected = [rotate(shape.envelope, 21, (0, 0)) for shape in (aircraft, building)]
    rectangles = fit_rectangles(rotated, np.tile(np.eye(2), (2, 1, 1)), np.ones(2, bool))
    assert compute_iou(rectangles, expected).min() > 0.99


def test_only_the_rectangle_of_an_elongated_mask_excludes_a_protrusion():
    hull = shapely.box(0, 0, 80, 20)
    with_protrusion = hull | shapely.box(40, 20, 42, 24)
    disc = shapely.Point(0, 0).buffer(20)
    rotated = np.array(
        [rotate(shape, 21, (0, 0)) for shape in (hull, with_protrusion, disc, with_protrusion)]
    )
    rectangles = fit_rectangles(rotated, np.tile(np.eye(2), (4, 1, 1)), np.array([True, True, True, False]))
    assert shapely.area(rectangles) == pytest.approx([1600, 1600, 1600, 1920], rel=0.02)
    assert compute_iou(rectangles[:2], rotated[0]).min() > 0.98


def test_confident_mask_extends_a_fifth_beyond_a_box_that_is_too_small():
    logits = np.full((100, 100), -20, np.float32)
    logits[25:75, 10:90] = 20
    window = np.array([0.0, 0, 100, 100])
    polygon = extract_polygon(logits, window, np.array([25.0, 30, 75, 70]), window)
    assert polygon.bounds == pytest.approx((15, 25, 85, 75), abs=0.5)
