"""`export -o FILE.onnx`: the graph gives, in OpenVINO, what the detector gives in torch."""

import logging
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest
import torch

import fsodkit
from fsodkit.artifacts.schemas.model_card import ModelCard, read_card
from fsodkit.deployment.graph import Resampler, load_tile_detector
from fsodkit.deployment.graph_spec import GraphSpec, build_deepness_metadata
from fsodkit.detector.backbone import Backbone
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.dense.similarity import compare_with_examples
from fsodkit.detector.model import build_detector
from fsodkit.errors import InputError
from fsodkit.scenes.reader import Scene
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.export import ExportSettings
from fsodkit.stages.model_files import write_model
from fsodkit.structures.instances import Instances
from fsodkit.structures.oriented_boxes import compute_oriented_boxes, compute_oriented_iou
from tests.stages.test_added_classes import write_scene

OnnxRunner = pytest.importorskip("benchmarks.onnx_accuracy", reason="needs openvino").OnnxRunner

TINY = {"backbone": "test_resnet", "channels": 16, "hidden": 16, "proposals": 100}


@pytest.fixture(autouse=True)
def without_trace_log(monkeypatch):
    """pytest adds handlers to a logger that does not propagate, and torch then serializes its whole trace."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)


@pytest.fixture
def export_graph(cli):
    """Export a model, and return the `OnnxRunner` of its graph."""
    return lambda model, *options: OnnxRunner(cli("export", "--model", model, "-o", "m.onnx", *options).path)


def count_rows_without_objects(bias_name, image):
    """Return the output's row count for `image`, once the biases named `bias_name` rule out any object."""
    graph = onnx.load("m.onnx")
    for bias in (tensor for tensor in graph.graph.initializer if tensor.name.endswith(bias_name)):
        bias.CopyFrom(onnx.numpy_helper.from_array(np.full(bias.dims, -50, np.float32), bias.name))
    onnx.save(graph, "empty.onnx")
    return len(OnnxRunner(Path("empty.onnx")).run_tile(image))


def create_card(**fields):
    required = {
        "detector": DetectorSettings(**TINY),
        "classes": ("a", "b"),
        "object_px": 32,
        "largest_px": 150,
    }
    return ModelCard(**required | fields)


def store_model(workspace, detector, card):
    def build(staging):
        write_model(staging.path, detector, card, [])
        return {}

    return workspace.produce("model", stage="finetune", revision=1, settings=card.detector, build=build)


def draw_texture(size, band_count=3):
    coarse = np.random.default_rng(0).integers(0, 256, (size // 8, size // 8, 3), np.uint8)
    return np.array(PIL.Image.fromarray(coarse).resize((size, size)))[..., :band_count]


def predict_instances(model, image):
    """Return `predict`'s detections, with the polygons that the detector itself gives."""
    return (
        fsodkit.load_model(model, device="cpu")
        .predict(image, min_score=0, precision="fp32")
        .dataset.instances
    )


def assert_same_detections(actual: Instances, expected: Instances, score_tolerance=1e-3, min_iou=0.99):
    """Each of the 20 best `expected` detections is in `actual`, with its class, score and shape."""
    assert len(actual) == pytest.approx(len(expected), rel=0.1)
    assert len(expected)
    actual_shapes = compute_oriented_boxes(actual)
    best = expected[:20]
    for shape, score, label in zip(compute_oriented_boxes(best), best.scores, best.labels, strict=True):
        is_match = (actual.labels == label) & (compute_oriented_iou(actual_shapes, shape) > min_iou)
        assert pytest.approx(score, abs=score_tolerance) in actual.scores[is_match].tolist()


def read_square(card, path="data/scenes/c.tif"):
    with Scene(path, input_spec=card.input_spec) as scene:
        return scene.read_pixels((0, 0, 160, 160))[0]


def test_two_stage_detector_is_traceable(format1_models):
    model = format1_models.resolve("model:default", ("model",), hint="")
    spec = GraphSpec.from_card(read_card(model), ExportSettings(tile_size=160))
    image = read_square(create_card())
    tile = torch.tensor(image).permute(2, 0, 1)[None].contiguous() / 255
    with torch.no_grad():
        traced = torch.export.export(load_tile_detector(model, spec), (torch.zeros_like(tile),))
        scores = traced.module()(tile)[0, 4:].amax(0).sort(descending=True).values
    assert scores[:20].tolist() == pytest.approx(predict_instances(model, image).scores[:20], abs=1e-3)


@pytest.mark.slow
def test_released_model_with_base_heads_and_a_rescorer(format1_models, export_graph):
    runner = export_graph("model:default", "--tile-size", 160)
    image = read_square(create_card())
    assert_same_detections(runner.detect(image), predict_instances("model:default", image))
    assert count_rows_without_objects("objectness.bias", image) == 0
    assert runner.metadata["class_names"] == {"0": "ship", "1": "bâteau"}
    assert (runner.metadata["resolution"], runner.metadata["tile_size"]) == (50.02, 160)
    assert runner.metadata["fsodkit_card"]["pretrained_models"][0]["licence"] == "apache-2.0"


def test_dense_model_with_a_scale_one_band_and_an_oriented_class(ws, export_graph, tmp_path):
    torch.manual_seed(0)
    settings = DetectorSettings(**TINY, oriented_labels=(1,))
    detector = DenseDetector(settings, Backbone("test_resnet", False), 2, 3)
    image = draw_texture(200, 1)
    pixels = torch.tensor(image[:192, :192]).permute(2, 0, 1).expand(1, 3, -1, -1)
    detector.projection.fit([detector.extract_vectors(pixels)])
    torch.nn.init.normal_(detector.head.output.weight, std=0.1)
    detector.thresholds.fill_(0.05)
    descriptors = torch.randn(20, 2, detector.projection.width)
    comparison, _ = compare_with_examples(descriptors, torch.arange(20), descriptors[:3], torch.eye(3) > 0)
    detector.clutter_filter.set_class(1, comparison._replace(clutter_sigmas=torch.tensor(1.0)))
    model = store_model(ws, detector, create_card(detector=settings, dense=True, scale=0.7, bands=(1,)))
    runner = export_graph(model.id, "--tile-size", 200)
    rows = runner.run_tile(image)
    assert rows.shape[1] == 7
    assert (rows[rows[:, 4] > 0, 6] == 0).all() and (rows[rows[:, 5] > 0, 6] != 0).all()
    expected = predict_instances(model, image)
    assert set(expected.labels) == {0, 1}
    assert_same_detections(runner.detect(image, with_nms=False), expected, score_tolerance=0.01, min_iou=0.9)
    assert count_rows_without_objects("head.output.bias", image) == 0
    content = Path("m.onnx").read_bytes()
    assert not [path for path in (tmp_path, Path(fsodkit.__file__).parent) if bytes(path) in content]
    assert list(tmp_path.glob("m.onnx*")) == [tmp_path / "m.onnx"]


@pytest.mark.slow
def test_released_model_with_prototype_calibration(format1_models, export_graph):
    model = "model:defrcn"
    image = read_square(create_card())
    actual = export_graph(model, "--tile-size", 160).detect(image)
    assert_same_detections(actual, predict_instances(model, image), score_tolerance=0.02, min_iou=0.95)


@pytest.mark.slow
def test_anchor_detector_with_an_oriented_class(ws, export_graph):
    torch.manual_seed(0)
    settings = DetectorSettings(**TINY, name="r50-fpn", oriented_labels=(1,))
    detector = build_detector(settings, 1, 1)
    for name, weight in detector.branch.named_parameters():
        if name.endswith(("objectness.weight", "classifier.weight", "oriented_regressor.weight")):
            torch.nn.init.normal_(weight, std=1)
    model = store_model(ws, detector, create_card(detector=settings, novel=("b",)))
    image = draw_texture(160)
    actual = export_graph(model.id, "--tile-size", 160).detect(image)
    assert_same_detections(actual, predict_instances(model, image))


@pytest.mark.slow
def test_added_classes_at_their_own_scales(extended, export_graph, monkeypatch, tmp_path):
    monkeypatch.setattr("fsodkit.detector.rpn.PointRPN.min_objectness", 0.0)
    write_scene(tmp_path / "scene.tif", 5, ["ship", "plane", "court"], size=(256, 256))
    runner = export_graph(extended.courts, "--tile-size", 256)
    with Scene(tmp_path / "scene.tif") as scene:
        actual = runner.detect(scene.read_pixels((0, 0, 256, 256))[0])
    expected = predict_instances(extended.courts, tmp_path / "scene.tif")
    assert list(runner.metadata["class_names"].values()) == ["ship", "tank", "plane", "court"]
    for label in range(4):
        assert_same_detections(actual[actual.labels == label], expected[expected.labels == label], 0.02, 0.9)


@pytest.mark.parametrize("size", [27, 64, 150])
def test_resampler_equals_pillow(size):
    image = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    expected = np.array(PIL.Image.fromarray(image).resize((size, size), PIL.Image.Resampling.BILINEAR))
    errors = np.abs(Resampler(64, size)(torch.tensor(image).float()[None, None])[0, 0].numpy() - expected)
    assert errors.max() <= 1 and errors.mean() < 0.05


def test_deepness_metadata():
    card = create_card(detector=DetectorSettings(oriented_labels=(1,)), scale=2, resolution_m=0.3)
    assert build_deepness_metadata(card, GraphSpec.from_card(card, ExportSettings())) == {
        "model_type": "Detector",
        "det_type": "YOLO_Ultralytics_obb",
        "class_names": {0: "a", 1: "b"},
        "resolution": 30,
        "tile_size": 512,
        "tiles_overlap": 17,
        "det_conf": 0.65,
        "det_iou_thresh": 0.25,
        "standardization_mean": [0, 0, 0],
        "standardization_std": [1, 1, 1],
    }
    assert not GraphSpec.from_card(card, ExportSettings(geometry="box")).is_oriented


def test_class_groups_share_the_finest_resolution_and_need_equal_bands():
    fine = create_card(resolution_m=0.5)
    coarse = create_card(classes=("c",), novel=("c",), resolution_m=2, scale=3)
    spec = GraphSpec.from_card(ModelCard.from_groups([fine, coarse]), ExportSettings())
    assert (spec.resolution_m, spec.tile_size, spec.window_sizes) == (0.5, 1024, (1024, 768))
    card = ModelCard.from_groups([fine, coarse.model_copy(update={"bands": (4, 3, 2)})])
    with pytest.raises(InputError, match="different bands"):
        GraphSpec.from_card(card, ExportSettings())


def test_c4_detector_is_refused():
    with pytest.raises(InputError, match="neck = c4"):
        GraphSpec.from_card(create_card(detector=DetectorSettings(name="r101-c4")), ExportSettings())
