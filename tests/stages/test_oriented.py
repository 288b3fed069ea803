"""Learning oriented boxes, on rows of slanted bars whose axis-aligned boxes overlap."""

import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fsodkit import load_model
from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.schemas.shots import read_shots
from fsodkit.artifacts.store import Artifact
from fsodkit.data.training_set import find_oriented_labels
from fsodkit.detector.runner import BatchRunner
from fsodkit.inference.model_loader import load_detector
from fsodkit.methods.mining import decode_candidates, encode_candidates
from fsodkit.methods.ps_ttl import select_pseudo_labels
from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.boxes import compute_iou
from fsodkit.structures.instances import Instances, ShapeSource
from fsodkit.structures.oriented_boxes import (
    compute_oriented_boxes,
    compute_oriented_iou,
    convert_to_polygons,
)
from fsodkit.structures.sample import Sample
from fsodkit.training.copy_paste import paste_objects
from fsodkit.training.images import LabelledImage
from fsodkit.training.samplers import BalancedSampler
from tests.artifacts.squares import sets
from tests.tiny_model import CPU, build_tiny_detector

COLOURS = ((230, 40, 40), (230, 130, 40))
QUICK_ARGS = sets("crop=96", "batch=4", "zoom=[0.9,1.1]")


def create_instances(oriented_boxes, **columns):
    polygons = convert_to_polygons(np.array(oriented_boxes, float))
    return Instances.from_boxes(polygons.compute_bounds(), polygons, **columns)


def draw_bars(angle, label):
    """Return a 96 px image of two parallel 52 × 9 px bars, 12 px apart, and their instances."""
    offset = 6 * np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])
    instances = create_instances([[*(48 + sign * offset), 52, 9, angle] for sign in (-1, 1)], labels=label)
    image = Image.new("RGB", (96, 96), (100, 100, 100))
    for corners in instances.polygons.vertices.reshape(-1, 8):
        ImageDraw.Draw(image).polygon((corners - 0.5).tolist(), COLOURS[label])
    return np.array(image), instances


def detect_bars(model, angle, label):
    pixels, expected = draw_bars(angle, label)
    detections = BatchRunner(load_detector(Artifact.open(model)), CPU)([pixels])[0].detections
    return detections[detections.labels == label], expected


def compute_best_oriented_iou(model, angle, label):
    detections, expected = detect_bars(model, angle, label)
    assert (detections.polygons.vertex_counts == 4).all()
    predicted = compute_oriented_boxes(detections[:2])
    return compute_oriented_iou(compute_oriented_boxes(expected)[:, None], predicted).max(1)


@pytest.fixture(scope="module")
def study(tmp_path_factory, run_cli, tiny_weights):
    directory = tmp_path_factory.mktemp("oriented")
    (directory / "images").mkdir()
    coco = {
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "orange"}],
        "images": [],
        "annotations": [],
    }
    rng = np.random.default_rng(0)
    for index in range(32):
        label = int(index % 4 == 0)
        pixels, instances = draw_bars(rng.uniform(0, 180), label)
        Image.fromarray(pixels + rng.integers(0, 20, pixels.shape, np.uint8)).save(
            directory / f"images/{index}.png"
        )
        coco["images"].append({"id": index, "file_name": f"{index}.png", "width": 96, "height": 96})
        for (x0, y0, x1, y1), rings in zip(
            instances.boxes.tolist(), instances.polygons.to_coco(), strict=True
        ):
            annotation = {"id": len(coco["annotations"]), "image_id": index, "category_id": label + 1}
            coco["annotations"].append(
                annotation | {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": rings}
            )
    (directory / "labels.json").write_text(json.dumps(coco))

    def run(*arguments):
        return run_cli(*arguments, "-w", directory / "workspace").path

    run("prepare-splits", directory / "images", "--labels", directory / "labels.json", "--novel", "orange")
    run("tile")
    detector = sets(
        "detector.channels=32", "detector.hidden=64", "detector.frozen_stride=0", "backbone_rate=1"
    )
    base_arguments = ("base-train", "--backbone", tiny_weights, *QUICK_ARGS, *detector)
    base = run(*base_arguments, "--steps", 400, *sets("learning_rate=8e-3", "rotate=1"))
    tuned = run("finetune", "--shots", 6, "--steps", 100, *QUICK_ARGS)
    return SimpleNamespace(run=run, base=base, tuned=tuned, base_arguments=base_arguments)


def test_base_train_learns_the_oriented_boxes_of_packed_neighbours(study):
    ious = [compute_best_oriented_iou(study.base, angle, 0) for angle in (40, 115, 140)]
    assert np.mean(ious) > 0.55  # an axis-aligned box reaches about 0.25


def test_finetune_and_ttl_continue_to_learn_oriented_boxes(study):
    adapted = study.run("ttl", "--model", study.tuned, "--steps", 2, *sets("crop=96", "sure=none"))
    artifacts = [Artifact.open(model) for model in (study.tuned, adapted)]
    assert read_card(artifacts[1]).oriented_classes == ("red", "orange")
    for shot in read_shots(artifacts[1]):
        assert np.sort(compute_oriented_boxes(shot.instances)[0, 2:4]) == pytest.approx([9, 52], abs=0.1)
    before, after = (load_detector(model).branch.box_head.oriented_regressor.weight for model in artifacts)
    assert not torch.equal(before, after)
    for label in (0, 1):
        ious = [compute_best_oriented_iou(adapted, angle, label) for angle in (40, 115, 140)]
        assert np.mean(ious) > 0.45  # an axis-aligned box reaches about 0.25


def test_the_api_returns_learned_oriented_boxes_without_a_segmenter(study):
    pixels, _ = draw_bars(40, 0)
    detections = load_model(study.base).predict(pixels, geometry="oriented", segmenter="missing.safetensors")
    instances = detections.dataset.instances
    assert set(instances.shape_sources.tolist()) == {ShapeSource.DETECTOR}
    assert compute_oriented_boxes(instances)[:2, 2:4].min(1) == pytest.approx([9, 9], abs=3)


@pytest.mark.parametrize("setting", ["oriented=false", "overhead=false"])
def test_a_setting_turns_oriented_boxes_off(study, setting):
    model = study.run(*study.base_arguments, "--steps", 1, *sets(setting))
    assert read_card(Artifact.open(model)).oriented_classes == ()
    assert detect_bars(model, 40, 0)[0].polygons is None


def test_only_classes_with_real_shapes_are_oriented():
    angles = [0, 2, 30, 0]  # a box, a reprojected box, and a class with one slanted object
    instances = create_instances([[50, 50, 30, 10, angle] for angle in angles], labels=[0, 1, 3, 3])
    assert find_oriented_labels(instances) == (3,)
    assert find_oriented_labels(replace(instances, polygons=None)) == ()


def test_detections_of_other_classes_have_no_polygon():
    detector = build_tiny_detector(oriented_labels=(1,))
    torch.nn.init.zeros_(detector.branch.rpn.objectness.bias)
    torch.nn.init.ones_(detector.branch.box_head.classifier.weight)
    for prediction in BatchRunner(detector, CPU)([draw_bars(0, 0)[0]] * 2):
        detections = prediction.detections
        assert set(detections.labels) == {0, 1}
        assert np.array_equal(detections.polygons.present, detections.labels == 1)
        untrained_boxes = detections.boxes[detections.labels == 1]
        assert detections.polygons.compute_bounds() == pytest.approx(untrained_boxes, abs=0.01)


def test_an_empty_mining_result_from_another_process_can_be_checkpointed(tmp_path):
    gathered = pickle.loads(pickle.dumps(Instances.from_boxes()))
    torch.save(encode_candidates(gathered), tmp_path / "state.pt")
    assert decode_candidates(**torch.load(tmp_path / "state.pt")).boxes.shape == (0, 4)


def test_pseudo_labels_keep_slanted_neighbours_also_in_a_checkpoint():
    oriented_boxes = [[50, 50, 60, 6, 45], [55, 55, 60, 6, 45], [60, 60, 60, 6, 45], [60, 60, 58, 6, 45]]
    detections = create_instances(oriented_boxes, scores=[0.9, 0.6, 0.55, 0.5])
    assert compute_iou(detections.boxes[0], detections.boxes[1]) > 0.6
    pseudo_labels = select_pseudo_labels(detections, 0.8, 0.3, None)
    assert pseudo_labels.scores.tolist() == [0.9, 0.6, 0.55]
    restored = decode_candidates(**encode_candidates(pseudo_labels))
    assert np.array_equal(restored.polygons.vertices, detections.polygons.vertices[:12])


@pytest.mark.parametrize("seed", range(5))
def test_copy_paste_keeps_the_whole_rotated_shape(seed):
    pixels, instances = draw_bars(10, 0)
    objects = BalancedSampler.from_classes([LabelledImage.from_array(pixels, instances[:1])], range(1), 0)
    background = LabelledImage.from_array(np.zeros((300, 300, 3), np.uint8), Instances.from_boxes())
    settings = TrainingSettings(recolour=0, rotate=1, zoom=(1, 1))
    sample = Sample(background.read(), background.instances)
    sample = paste_objects(sample, objects, [background], settings, np.random.default_rng(seed))
    assert len(sample.instances)
    assert np.allclose(np.sort(compute_oriented_boxes(sample.instances)[:, 2:4]), [9, 52])
    corners = sample.instances.polygons.vertices.reshape(-1, 4, 2)
    end_points = (corners[:, :2] + corners[:, :1:-1]) / 2
    x, y = (0.9 * end_points + 0.1 * corners.mean(1, keepdims=True)).astype(int).T
    assert sample.image[y, x, 0].min() > 200
