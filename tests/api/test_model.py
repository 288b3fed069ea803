"""`load_model` and `load_detections` against the command line, on a stored model with trained weights."""

import csv
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageColor

import fsodkit
from fsodkit.detector.segmenter import Masks
from fsodkit.errors import InputError
from fsodkit.inference.shapes import ShapeFitter
from fsodkit.report.drawing import get_class_colour

SCENE = "data/scenes/c.tif"


@pytest.fixture
def model(cli, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "artifacts" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return fsodkit.load_model("model:v2")


def list_rows(detections):
    return list(
        zip(detections.labels.tolist(), detections.scores.tolist(), detections.boxes.tolist(), strict=True)
    )


def read_array():
    with rasterio.open(SCENE) as dataset:
        return dataset.read().transpose(1, 2, 0)


@pytest.mark.parametrize("window", [1280, 128])
def test_an_array_a_path_a_dataset_and_an_artifact_equal_the_command(model, cli, window):
    artifact = cli(
        "predict",
        SCENE,
        "--model",
        "model:v2",
        "--min-score",
        0.3,
        "--set",
        f"window={window}",
        "-o",
        "a.csv",
    ).path
    with Path("a.csv").open(encoding="utf-8") as file:
        expected = [
            (label, float(score), list(map(float, box[:4])))
            for _, label, score, *box in list(csv.reader(file))[1:]
        ]
    assert len(expected) >= 4
    with rasterio.open(SCENE) as dataset:
        for image in (read_array(), SCENE, Path(SCENE), dataset):
            assert list_rows(model.predict(image, min_score=0.3, window=window)) == expected
        assert not dataset.closed
    assert list_rows(fsodkit.load_detections(artifact, min_score=0.3)) == expected


def test_a_model_directory_predicts_without_a_workspace(model, tmp_path):
    expected = list_rows(model.predict(SCENE))
    shutil.move(model.artifact.path, "alone")
    shutil.rmtree("fsodkit-workspace")
    detections = fsodkit.load_model("alone").predict(read_array())
    assert list_rows(detections) == expected and 0 < len(detections) < len(
        fsodkit.load_model("alone").predict(SCENE, 0)
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "data"]


def test_features_equal_the_geojson_file_and_are_in_pixels_for_an_array(model, cli):
    artifact = cli("predict", SCENE, "--model", "model:v2", "-o", "a.geojson").path
    expected = json.loads(Path("a.geojson").read_text(encoding="utf-8"))["features"]
    with rasterio.open(SCENE) as dataset:
        from_dataset = model.predict(dataset)
    for detections in (from_dataset, fsodkit.load_detections(artifact)):
        features = json.loads(json.dumps(detections.__geo_interface__))["features"]
        assert [feature["properties"] for feature in features] == [
            feature["properties"] for feature in expected
        ]
        coordinates = [
            [feature["geometry"]["coordinates"] for feature in part] for part in (features, expected)
        ]
        np.testing.assert_allclose(*coordinates, rtol=0, atol=1e-8)
    best = model.predict(read_array())[0]
    (ring,) = best.__geo_interface__["features"][0]["geometry"]["coordinates"]
    assert [*np.min(ring, 0), *np.max(ring, 0)] == best.boxes[0].tolist()


def test_detections_draw_themselves_after_their_dataset_is_closed(model):
    with rasterio.open(SCENE) as dataset:
        detections = model.predict(dataset, min_score=0.3)
    ship = detections[detections.labels == "ship"][0]
    image = Image.open(io.BytesIO(ship._repr_png_()))
    xmin, ymin, _, ymax = ship.boxes[0]
    assert image.size == (256, 160) and ship.draw(max_size=64).size == (64, 40)
    assert image.getpixel((int(xmin), int((ymin + ymax) / 2))) == ImageColor.getrgb(get_class_colour(0))


def test_bad_input_raises_an_input_error(model):
    with pytest.raises(InputError, match="one image, not 4"):
        model.predict("data/scenes")
    with pytest.raises(InputError, match=r"\(H, W, C\)"):
        model.predict(read_array().transpose(2, 0, 1))


def test_the_stages_are_importable_and_the_package_imports_nothing_heavy():
    script = "import sys, fsodkit; print(sorted({'numpy', 'torch'} & set(sys.modules)), "
    script += "fsodkit.ttl.__module__, 'torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "[] fsodkit.stages.ttl False\n"
    )


def test_a_stage_accepts_a_loaded_model(model):
    assert fsodkit.predict(SCENE, model=model).manifest.inputs["model"].id == "model:v2"


def test_released_model_gives_oriented_boxes_of_an_array(model, monkeypatch):
    def segment_diamonds(images, boxes, image_indices):
        distances = np.abs(np.linspace(-1, 1, 64, dtype=np.float32))
        logits = np.broadcast_to(1000 * (0.95 - distances - distances[:, None]), (len(boxes), 1, 64, 64))
        yield Masks(np.arange(len(boxes)), logits, boxes, np.ones((len(boxes), 1)))

    monkeypatch.setattr(ShapeFitter, "segmenter", SimpleNamespace(segment_boxes=segment_diamonds))
    boxes = model.predict(read_array(), min_score=0.3)[:1]
    oriented = model.predict(read_array(), min_score=0.3, geometry="oriented")[:1]
    assert list_rows(oriented) == list_rows(boxes)
    assert oriented.geometry_sources.tolist() == ["segmenter"]
    assert oriented.shapes[0].centroid.distance(boxes.shapes[0].centroid) < 1
    assert len(oriented.shapes[0].exterior.coords) == 5 and not oriented.shapes[0].equals(boxes.shapes[0])
