import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, read_detections
from fsodkit.formats.labels import read_labels
from fsodkit.inference import checkpoint
from fsodkit.stages.predict import predict
from tests.label_files import rows
from tests.stub_detector import NORTH_UP, StubDetector, make_model, use_detector, write_scene

OBJECTS = [(10, 20, 50, 40, 0, 90), (180, 100, 230, 160, 1, 70), (300, 10, 320, 30, 0, 20)]
SMALL_WINDOWS = ("--set", "window=128")
LAYER_FILES = ["detections.gpkg", "detections.shp", "detections.geojson"]

# 3° east, 45° north is on the central meridian of UTM zone 31.
EASTING = 500_000
NORTHING = 4_982_950.400
GRID_TRANSFORMS = {
    "north-up": Affine.scale(0.5, -0.5),
    "south-up": Affine.scale(0.5),
    "rotated": Affine.rotation(30) @ Affine.scale(0.5, -0.5),
}


@pytest.fixture
def detector(cli, monkeypatch):
    make_model()
    write_scene("scene.tif", (400, 200), OBJECTS)
    return use_detector(monkeypatch, StubDetector())


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def read_vector_layer(path):
    metadata, _, shapes, columns = pyogrio.raw.read(path, columns=["label", "score", "image"])
    return (
        metadata["crs"],
        shapely.from_wkb(shapes),
        dict(zip(metadata["fields"], map(list, columns), strict=True)),
    )


def write_geojson(path, shape, crs=None):
    feature = {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(shape)}
    member = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    Path(path).write_text(json.dumps({"type": "FeatureCollection", **member, "features": [feature]}))


def test_csv_has_pixel_boxes_with_the_unit_in_the_column_names(cli, detector):
    result = cli("predict", "scene.tif", "-o", "detections.csv", "--json", *SMALL_WINDOWS).json
    scene = str(Path("scene.tif").absolute())
    assert [row[:7] for row in read_csv_rows("detections.csv")] == [
        ["image", "label", "score", "xmin_px", "ymin_px", "xmax_px", "ymax_px"],
        [scene, "ship", "0.9", "10.0", "20.0", "50.0", "40.0"],
        [scene, "storage tank", "0.7", "180.0", "100.0", "230.0", "160.0"],
    ]
    assert result["summary"]["objects"] == {"ship": 1, "storage tank": 1}
    assert result["summary"]["windows"] == len(detector.sizes) == 8


def test_changing_threshold_or_output_reuses_detections(cli, detector):
    first = cli("predict", "scene.tif", "-o", "detections.csv").path
    assert cli("predict", "scene.tif", "-o", "detections.json", "--min-score", 0).path == first
    assert len(detector.sizes) == 1
    results = json.loads(Path("detections.json").read_text())
    assert [row["score"] for row in results] == [0.9, 0.7, 0.2]
    assert results[1] == {
        "image_id": "scene",
        "file_name": str(Path("scene.tif").absolute()),
        "category_id": 2,
        "category_name": "storage tank",
        "bbox": [180, 100, 50, 60],
        "score": 0.7,
    }


def test_coco_results_restore_text_image_ids_and_category_ids_with_gaps(cli, detector):
    categories = [{"id": 0, "name": "Storage_Tank"}, {"id": 17, "name": "ship"}]
    images = [{"id": "x-1", "file_name": "other.tif"}, {"id": "x-2", "file_name": "scene.tif"}]
    Path("ids.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": []}))
    assert cli("predict", "scene.tif", "-o", "detections.json", "--coco-ids", "ids.json").exit_code == 0
    results = json.loads(Path("detections.json").read_text())
    assert [(row["image_id"], row["category_id"]) for row in results] == [("x-2", 17), ("x-2", 0)]


@pytest.mark.parametrize("grid", GRID_TRANSFORMS)
def test_known_coordinates_round_trip_through_every_layer_format(cli, detector, grid):
    transform = Affine.translation(EASTING, NORTHING) @ GRID_TRANSFORMS[grid] @ Affine.translation(-150, -60)
    write_scene("scene.tif", (400, 200), [], transform)
    write_geojson("label.geojson", shapely.Point(3, 45).buffer(1e-4))
    box = read_labels(["scene.tif"], "label.geojson").dataset.instances.boxes[0].round().astype(int).tolist()
    write_scene("scene.tif", (400, 200), [(*box, 0, 90)], transform)
    corners = shapely.transform(shapely.box(*box), lambda xy: np.transpose(transform @ xy.T))
    for name in LAYER_FILES:
        assert cli("predict", "scene.tif", "-o", name, *SMALL_WINDOWS).exit_code == 0
        crs, (shape,), fields = read_vector_layer(name)
        assert fields == {"label": ["ship"], "score": [0.9], "image": ["scene.tif"]}
        if name.endswith("geojson"):
            assert (crs, shape.centroid.coords[0]) == ("EPSG:4326", pytest.approx((3, 45), abs=1e-7))
        else:
            assert (crs, shape.centroid.coords[0]) == (
                "EPSG:32631",
                pytest.approx((EASTING, NORTHING), abs=0.01),
            )
            assert shape.hausdorff_distance(corners) < 1e-6
        read_back = read_labels(["scene.tif"], name).dataset.instances
        assert read_back.boxes[0] == pytest.approx(box, abs=0.001)


@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="GDAL's programs are not installed")
@pytest.mark.parametrize(("name", "epsg"), list(zip(LAYER_FILES, [32631, 32631, 4326], strict=True)))
def test_ogrinfo_reads_each_layer_with_its_crs(cli, detector, name, epsg):
    cli("predict", "scene.tif", "-o", name)
    process = subprocess.run(["ogrinfo", "-ro", "-al", name], capture_output=True, text=True, check=True)
    assert not process.stderr
    for line in (f'ID["EPSG",{epsg}]]', "Feature Count: 2", "label (String) = storage tank"):
        assert line in process.stdout


@pytest.mark.parametrize("name", LAYER_FILES[:2])
def test_georeferenced_scene_without_crs_gives_aligned_layer(cli, detector, name):
    cli("predict", "scene.tif", "-o", name)
    result = cli("predict", write_scene("no-crs.tif", (400, 200), OBJECTS, crs=None), "-o", name)
    crs, shapes, _ = read_vector_layer(name)
    assert (crs, shapes[0].bounds) == (None, (500_005, 4_999_980, 500_025, 4_999_990))
    assert "no-crs.tif has no CRS" in result.stderr


@pytest.mark.parametrize("west", [179.998, 200], ids=["across-180", "past-180"])
def test_geojson_reads_back_on_a_scene_with_longitudes_past_180(cli, detector, west):
    write_scene("pacific.tif", (400, 200), OBJECTS, Affine(1e-5, 0, west, 0, -1e-5, 20), "EPSG:4326")
    assert cli("predict", "pacific.tif", "-o", "detections.geojson", "--min-score", 0).exit_code == 0
    boxes = read_labels(["pacific.tif"], Path("detections.geojson")).dataset.instances
    assert boxes.boxes.round(2).tolist() == [list(row[:4]) for row in OBJECTS]


def test_no_detections_writes_valid_empty_files(cli, detector):
    write_scene("scene.tif", (100, 100), [])
    for name in [*LAYER_FILES, "detections.csv", "detections.json"]:
        assert cli("predict", "scene.tif", "-o", name).exit_code == 0
    assert [pyogrio.read_info(name)["features"] for name in LAYER_FILES] == [0, 0, 0]
    assert read_vector_layer("detections.gpkg")[::2] == (
        "EPSG:32631",
        {"label": [], "score": [], "image": []},
    )
    assert (len(read_csv_rows("detections.csv")), json.loads(Path("detections.json").read_text())) == (1, [])


def test_names_that_look_like_formulas_stay_text_and_read_back(cli, detector):
    make_model(classes=("=1+1", "réservoir, vide"))
    for name in ("detections.csv", "detections.shp"):
        cli("predict", "scene.tif", "-o", name)
        assert read_labels(["scene.tif"], name).dataset.classes == ("=1+1", "réservoir, vide")
    assert read_csv_rows("detections.csv")[1][1] == "'=1+1"


@pytest.mark.parametrize("start", [150, 200, 250], ids=["both-truncated", "one-truncated", "abutting"])
def test_overlapping_scenes_give_each_object_once(cli, detector, start):
    objects = [
        (10, 20, 50, 40, 0, 90),
        (140, 100, 290, 160, 1, 70),
        (210, 10, 230, 30, 0, 60),
        (230, 10, 245, 30, 0, 55),
    ]
    write_scene("west.tif", (250, 200), objects)
    shifted = [(x0 - start, y0, x1 - start, *rest) for x0, y0, x1, *rest in objects if x1 > start]
    write_scene("east.tif", (400 - start, 200), shifted, NORTH_UP @ Affine.translation(start, 0))
    write_scene("far.tif", (100, 100), objects[:1], NORTH_UP @ Affine.translation(5000, 0))
    cli("predict", "west.tif", "east.tif", "far.tif", "-o", "detections.gpkg")
    pixels = shapely.transform(
        read_vector_layer("detections.gpkg")[1], lambda xy: np.transpose(~NORTH_UP @ xy.T)
    )
    expected = [*(list(row[:4]) for row in objects), [5010, 20, 5050, 40]]
    assert sorted(shapely.bounds(pixels).round(3).tolist()) == expected


def test_scenes_in_different_crss_are_merged_in_the_first_one(cli, detector):
    write_scene(
        "utm.tif",
        (100, 100),
        [(80, 40, 100, 60, 0, 80)],
        Affine(0.5, 0, EASTING - 45, 0, -0.5, NORTHING + 25),
    )
    degrees = Affine(4e-6, 0, 2.99988, 0, -4e-6, 45.0004)
    write_scene("degrees.tif", (200, 200), [(14, 89, 46, 111, 0, 90)], degrees, "EPSG:4326")
    cli("predict", "utm.tif", "degrees.tif", "-o", "detections.gpkg")
    crs, (shape,), fields = read_vector_layer("detections.gpkg")
    assert (crs, fields["image"]) == ("EPSG:32631", ["degrees.tif"])
    assert shape.bounds == pytest.approx((EASTING - 5, NORTHING - 5, EASTING + 5, NORTHING + 5), abs=0.2)


def test_fragment_at_nodata_border_is_replaced_by_complete_box_of_another_scene(cli, detector):
    write_scene("a.tif", (200, 100), [(100, 20, 110, 60, 0, 95)], border_px=100)
    write_scene("b.tif", (120, 100), [(50, 20, 110, 60, 0, 80)])
    cli("predict", "a.tif", "b.tif", "-o", "detections.gpkg")
    assert read_vector_layer("detections.gpkg")[2] == {"label": ["ship"], "score": [0.8], "image": ["b.tif"]}


@pytest.mark.parametrize("size", [(400, 200), (150, 100)], ids=["same-extent", "contained"])
def test_two_acquisitions_of_one_area_are_not_merged(cli, detector, size):
    write_scene("feb.tif", size, [OBJECTS[0], (70, 50, 100, 80, 0, 60)])
    cli("predict", "scene.tif", "feb.tif", "-o", "both.gpkg")
    assert read_vector_layer("both.gpkg")[2]["image"] == ["scene.tif", "scene.tif", "feb.tif", "feb.tif"]
    read_back = rows(read_labels(["scene.tif", "feb.tif"], "both.gpkg"))
    expected = [("feb", 10), ("feb", 70), ("scene", 10), ("scene", 180)]
    assert [(image, box[0]) for image, _, box in read_back] == expected
    assert [box[0] for *_, box in rows(read_labels(["feb.tif"], "both.gpkg"))] == [10, 70]


def test_a_crop_of_a_scene_merges_with_it(cli, detector):
    write_scene("crop.tif", (150, 100), OBJECTS[:1])
    cli("predict", "scene.tif", "crop.tif", "-o", "both.gpkg")
    assert read_vector_layer("both.gpkg")[2]["score"] == [0.9, 0.7]


@pytest.mark.parametrize("name", [*LAYER_FILES, "detections.csv", "detections.json"])
def test_every_format_distinguishes_repeated_file_names(cli, detector, name):
    scenes = ["north/a:1.tif", "south/a:1.tif"]
    for scene, row in zip(scenes, OBJECTS, strict=False):
        Path(scene).parent.mkdir()
        write_scene(scene, (400, 200), [row])
    cli("predict", *scenes, "-o", name)
    dataset = read_labels(scenes, name).dataset
    assert dataset.instances.image_indices.tolist() == [0, 1]
    assert dataset.instances.boxes[:, 0].round(2).tolist() == [10, 180]


def test_the_python_api_takes_a_single_path(detector):
    assert predict("scene.tif").manifest.summary["detections"] == 3
    assert predict(Path("scene.tif")).id == predict(["scene.tif"]).id


def test_an_aoi_with_an_old_style_crs_member_limits_windows_and_objects(cli, detector):
    write_geojson(
        "aoi.geojson", shapely.box(500_095, 4_999_925, 500_110, 4_999_940), "urn:ogc:def:crs:EPSG::32631"
    )
    assert (
        cli("predict", "scene.tif", "-o", "detections.csv", "--aoi", "aoi.geojson", *SMALL_WINDOWS).exit_code
        == 0
    )
    assert [row[1:4] for row in read_csv_rows("detections.csv")[1:]] == [["storage tank", "0.7", "180.0"]]
    assert len(detector.sizes) == 2


def test_coarser_scene_is_upsampled_to_model_resolution(cli, detector):
    make_model(resolution_m=0.25)
    result = cli("predict", "scene.tif")
    assert detector.sizes == [(800, 400)]
    assert "from 0.5 m a pixel to the model's 0.25 m" in result.stderr
    cli("predict", "scene.tif", "--scale", 1)
    assert detector.sizes[1:] == [(400, 200)]


def test_near_infrared_that_looks_like_alpha_can_be_declared_data(cli, detector):
    with rasterio.open("scene.tif") as scene:
        profile = scene.profile
        colours = scene.read()
    near_infrared = np.tile(np.uint8(np.where(np.arange(400) >= 100, 255, 0)), (1, 200, 1))
    with rasterio.open("four.tif", "w", **profile | {"count": 4}) as scene:
        scene.write(np.concatenate([colours, near_infrared]))
    for alpha, expected_xmins in {"auto": ["180.0"], "mask": ["180.0"], "data": ["10.0", "180.0"]}.items():
        assert cli("predict", "four.tif", "--alpha", alpha, "-o", "detections.csv").exit_code == 0
        assert [row[3] for row in read_csv_rows("detections.csv")[1:]] == expected_xmins


def test_objects_larger_than_overlap_warn(cli, detector):
    result = cli("predict", "scene.tif", *SMALL_WINDOWS, "--set", "overlap=32")
    assert "Warning: The model's largest objects (40 px) exceed the overlap (32 px)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scene.tif -o detections.xlsx", "Use one of .gpkg"),
        ("scene.tif plain.tif -o detections.gpkg", "plain.tif has no georeference"),
        ("no-crs.tif -o detections.geojson", "no-crs.tif: its coordinates cannot be converted"),
        ("scene.tif no-crs.tif -o detections.gpkg", "no-crs.tif: its coordinates cannot be converted"),
        ("scene.tif -o existing.csv", "--overwrite"),
        ("scene.tif -o existing.csv/detections.csv", "cannot write in"),
        ("scene.tif --aoi far.geojson -o far.geojson --overwrite", "is an input"),
        ("scene.tif --aoi far.geojson", "x 10 to 11"),
        ("scene.tif --aoi far.geojson", "The --aoi polygons in far.geojson miss the image"),
        ("no-crs.tif -o detections.geojson", "since it has no CRS"),
        ("scene.tif -o sc\udce8ne.gpkg", "not valid UTF-8"),
        ("scene.tif --alpha yes", "alpha"),
        ("scene.tif --aoi point.geojson", "contains no polygon"),
        ("scene.tif --aoi absent.gpkg", "absent.gpkg: no such file"),
        ("scene.tif --bands 1,2,9", "band"),
        ("scene.tif --min-score 50", "score"),
    ],
)
def test_invalid_input_is_rejected_before_inference(cli, detector, arguments, message):
    Image.new("RGB", (20, 20)).save("plain.tif")
    write_scene("no-crs.tif", (20, 20), [], crs=None)
    write_geojson("far.geojson", shapely.box(10, 50, 11, 51))
    write_geojson("point.geojson", shapely.Point(3, 45))
    Path("existing.csv").write_text("existing")
    result = cli("predict", *arguments.split())
    assert (result.exit_code, result.stdout, detector.sizes) == (2, "", [])
    assert message in result.stderr
    assert Path("existing.csv").read_text() == "existing"


def test_a_shapefile_named_after_its_scene_can_be_written_again(cli, detector):
    for min_score in (0.5, 0):
        assert cli("predict", "scene.tif", "-o", "scene.shp", "--min-score", min_score).exit_code == 0
    assert read_vector_layer("scene.shp")[2]["score"] == [0.9, 0.7, 0.2]


@pytest.mark.parametrize("batch_count", [1, 5])
def test_interrupted_run_resumes_within_a_scene(cli, detector, monkeypatch, batch_count):
    def interrupting_detector(images):
        if len(detector.sizes) == 2 * batch_count:
            raise KeyboardInterrupt
        return detector(images)

    interrupting_detector.batch_size = 2
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    command = ("predict", "scene.tif", write_scene("second.tif", (400, 200), OBJECTS[1:]), *SMALL_WINDOWS)
    use_detector(monkeypatch, interrupting_detector)
    assert cli(*command).exit_code == 130
    use_detector(monkeypatch, detector)
    boxes = read_detections(cli(*command).path / DETECTIONS_FILE).instances
    assert len(detector.sizes) == 16
    assert boxes.boxes.tolist() == [list(row[:4]) for row in OBJECTS + OBJECTS[1:]]
    assert boxes.image_indices.tolist() == [0, 0, 0, 1, 1]


def test_truncated_scene_is_reported_and_writes_no_output(cli, detector):
    content = Path(write_scene("truncated.tif", (900, 900), OBJECTS)).read_bytes()
    Path("truncated.tif").write_bytes(content[: len(content) * 3 // 4])
    result = cli("predict", "truncated.tif", "-o", "detections.csv")
    assert (result.exit_code, Path("detections.csv").exists()) == (2, False)
    assert "truncated.tif" in result.stderr
