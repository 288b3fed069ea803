import math

import numpy as np
import pytest
import timm
import torch
from torchvision.ops import box_iou, roi_align

from fsodkit.detector import matcher
from fsodkit.detector.backbone import Backbone
from fsodkit.detector.box_coder import decode_boxes, encode_boxes
from fsodkit.detector.boxes import compute_centres
from fsodkit.detector.neck import GradientDecoupledLayer
from fsodkit.detector.roi_align import multiscale_roi_align
from fsodkit.detector.roi_heads import compute_class_loss, get_candidate_classes, sample_rois
from fsodkit.detector.rpn import AnchorRPN, PointRPN
from fsodkit.detector.targets import Targets
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Sample
from tests.tiny_model import build_tiny_detector, create_targets


def test_deltas_are_faster_rcnns():
    anchor, box = torch.tensor([[0.0, 0, 10, 20]]), torch.tensor([[0.0, 5, 20, 15]])
    deltas = encode_boxes(box, anchor)
    assert deltas[0].tolist() == pytest.approx([0.5, 0, math.log(2), math.log(0.5)])
    assert torch.allclose(decode_boxes(deltas, anchor), box)


def test_many_objects_are_matched_in_chunks_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    anchors, objects = (torch.rand(n, 2).repeat(1, 2) * 100 + torch.tensor([0, 0, 20, 20]) for n in (500, 40))
    monkeypatch.setattr(matcher, "_MAX_PAIRS_PER_CHUNK", 1000)
    pairs = []

    def compute_quality(a, b):
        pairs.append(len(a) * len(b))
        return box_iou(a, b)

    assert torch.equal(
        matcher.match_boxes(anchors, objects, compute_quality)[0], box_iou(anchors, objects).amax(1)
    )
    assert max(pairs) == 1000


@pytest.mark.parametrize("samples", [1, 2])
def test_pooling_equals_torchvisions_roi_align_on_each_boxs_level(samples):
    torch.manual_seed(0)
    levels = [torch.randn(2, 5, 32, 40), torch.randn(2, 5, 16, 20)]
    small, large = torch.tensor([[0.0, 3.5, 41, 60]]), torch.tensor([[40.0, 20, 320, 256]])
    pooled = multiscale_roi_align(
        levels, [8, 16], torch.cat([large, small, large]), torch.tensor([0, 1, 1]), samples
    )
    for row, (image, box, level) in enumerate([(0, large, 1), (1, small, 0), (1, large, 1)]):
        expected = roi_align(levels[level][image][None], [box], 7, 1 / (8, 16)[level], samples, aligned=True)
        assert torch.allclose(pooled[row], expected[0], atol=1e-4)


def test_folded_norms_change_no_feature(tiny_weights, tmp_path):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    plain = timm.create_model("test_resnet").eval()
    for module in plain.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.running_mean, module.running_var, module.weight.data, module.bias.data):
                values.uniform_(0.5, 1.5)
    save_file(plain.state_dict(), tmp_path / "w.safetensors")
    backbone, pixels = Backbone("test_resnet", tmp_path / "w.safetensors"), torch.rand(1, 3, 64, 64) * 255
    expected = plain.forward_features((pixels - backbone.mean) / backbone.std)
    assert torch.allclose(backbone(pixels)[-1], expected, rtol=1e-4, atol=1e-3)


def test_only_the_early_stages_are_frozen():
    backbone = Backbone("test_resnet", False)
    backbone.freeze_up_to(4)
    trained = {name.split(".")[1] for name, p in backbone.named_parameters() if p.requires_grad}
    assert trained == {"layer2", "layer3", "layer4"}


def test_decoupling_scales_the_gradient_and_not_the_value():
    x = torch.tensor([[[[3.0]]]], requires_grad=True)
    layer = GradientDecoupledLayer(1, gradient_scale=0.25, affine=True)
    layer.scale.data.fill_(2)
    layer.shift.data.fill_(1)
    (y,) = layer([x])
    y.backward()
    assert (y.item(), x.grad.item(), layer.scale.grad.item()) == (7, 0.5, 3)


def test_the_four_points_around_an_objects_centre_are_positive():
    rpn = PointRPN(4, [8, 16])
    output = rpn([torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 4, 4)])
    positive, _, _ = rpn.match_anchors(output, 0, torch.tensor([[16.0, 8, 48, 40]]))
    assert compute_centres(output.anchors[positive]).tolist() == [[28, 20], [36, 20], [28, 28], [36, 28]]


@pytest.mark.parametrize("rpn_class", [PointRPN, AnchorRPN])
def test_a_tiny_box_still_gets_a_positive(rpn_class):
    rpn = rpn_class(4, [8, 16])
    output = rpn([torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 4, 4)])
    assert rpn.match_anchors(output, 0, torch.tensor([[17.0, 17, 21, 21]]))[0].sum() == 1


@pytest.mark.parametrize(
    ("options", "is_negative"),
    [({}, True), ({"partially_labelled": True}, False), ({"ignore_boxes": [[40, 40, 64, 64]]}, False)],
)
def test_unlabelled_regions_are_not_negatives_of_the_rpn(options, is_negative):
    rpn = PointRPN(4, [8])
    output = rpn([torch.zeros(1, 4, 8, 8)])
    output.logits.retain_grad()
    rpn.compute_losses(output, create_targets([[0, 0, 24, 24]], **options))["proposal_score"].backward()
    assert (output.logits.grad[0, -1] > 0) == is_negative


@pytest.mark.parametrize(("max_positive_count", "expected_ratio"), [(math.inf, 1), (4, 4), (2, 4)])
def test_a_crowded_sample_weighs_no_more_than_max_positive_count(max_positive_count, expected_ratio):
    rpn = PointRPN(4, [8])
    output = rpn([torch.zeros(2, 4, 8, 8)])
    output.logits.retain_grad()
    boxes = np.array([[x, y, x + 32, y + 32] for x in (0, 32) for y in (0, 32)])
    samples = [Sample(np.zeros((64, 64, 3)), Instances.from_boxes(part)) for part in (boxes[:1], boxes)]
    targets = Targets.from_samples(samples, 0, torch.device("cpu"))
    rpn.compute_losses(output, targets, max_positive_count=max_positive_count)["proposal_score"].backward()
    sparse, crowded = output.logits.grad[:, 9]  # a positive of the first box, which has four
    assert sparse / crowded == pytest.approx(expected_ratio)


def test_partial_labels_allow_background_or_any_novel_class():
    proposals = torch.tensor([[0.0, 0, 10, 4], [50, 50, 60, 60], [80, 80, 90, 90]])
    targets = create_targets([[0, 0, 10, 10]], [1], ignore_boxes=[[75, 75, 95, 95]], partially_labelled=True)
    rois = sample_rois([proposals], targets, 8)
    candidates = dict(
        zip(map(tuple, rois.boxes.tolist()), get_candidate_classes(rois, 3, 1).int().tolist(), strict=True)
    )
    assert candidates == {
        (0, 0, 10, 10): [0, 0, 1, 0],
        (0, 0, 10, 4): [1, 0, 0, 0],
        (50, 50, 60, 60): [1, 0, 1, 1],
    }


def test_class_loss_is_minus_log_of_the_allowed_probability():
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 2).log()
    candidates = torch.tensor([[False, True, False], [True, False, True]])
    assert compute_class_loss(logits, candidates).item() == pytest.approx(
        -(math.log(0.3) + math.log(0.7)) / 2
    )


def test_cosine_logits_are_twenty_times_the_cosine():
    head = build_tiny_detector(hidden=2).branch.box_head
    head.classifier.weight.data = torch.tensor([[5.0, 0], [0, 0.1], [-1, 0]])
    assert head.classify(torch.tensor([[3.0, 4]]))[0].tolist() == pytest.approx([12, 16, -12])


def test_dropout_leaves_the_cosines_the_same_on_average():
    head, features = build_tiny_detector().branch.box_head, torch.rand(1, 64)
    head.classifier.weight.data[0] = features[0]
    assert head.classify(features.expand(5000, 64), 0.8)[:, 0].mean().item() == pytest.approx(20, rel=0.03)


def test_a_sample_fills_up_with_negatives():
    positive = torch.arange(20) < torch.tensor([[1], [10]])
    sampled = matcher.subsample_labels(positive, ~positive & (torch.arange(20) < 15), 8, 0.25)
    assert ((sampled & positive).sum(1).tolist(), sampled.sum(1).tolist()) == ([1, 2], [8, 7])
    assert not sampled[:, 15:].any()


@pytest.mark.parametrize(
    ("name", "anchor_count", "width"), [("r101-fpn", 3 * 341, 1024), ("r101-c4", 15 * 16, 2048)]
)
def test_the_papers_resnet_101_detectors_have_their_shapes(name, anchor_count, width):
    detector = build_tiny_detector(name=name, backbone="resnet101", channels=256, hidden=1024)
    features = detector.compute_features(torch.zeros(1, 3, 64, 64))
    assert detector.branch.rpn(features.for_rpn).logits.shape == (1, anchor_count)
    pooled = detector.branch.pool_rois(features, torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([0]))
    assert detector.branch.box_head.embed(pooled).shape == (1, width)


@pytest.mark.parametrize(
    "backbone", ["test_vit", "test_convnext", "test_efficientnet", "swin_tiny_patch4_window7_224"]
)
def test_other_timm_families_give_the_same_pyramid(backbone):
    detector = build_tiny_detector(backbone=backbone)
    detector.set_trainable(["backbone"])
    levels = detector.compute_features(torch.zeros(1, 3, 96, 160)).for_box_head
    assert [tuple(level.shape[1:]) for level in levels] == [(32, 12, 20), (32, 6, 10), (32, 3, 5)]


def test_the_detection_count_has_no_cap():
    detector = build_tiny_detector()
    with torch.no_grad():
        detector.branch.rpn.objectness.bias.fill_(5)
        detector.branch.rpn.regressor.bias.copy_(torch.tensor([0, 0, -2, -2]))
        detector.branch.box_head.classifier.weight.zero_()
    detections, _ = detector(torch.zeros(1, 3, 384, 384), [(384, 384)])
    assert (detections.labels == 0).sum() >= 48 * 48
