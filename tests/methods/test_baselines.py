"""TFA and DeFRCN on the default detector."""

import math
from copy import deepcopy

import pytest
import torch

from fsodkit.detector.rpn import SampledPointRPN
from fsodkit.methods.novel_pretraining import NovelPretraining, pretrain_novel_rows
from fsodkit.settings.detector import DetectorSettings
from fsodkit.training.loop import Trainer
from tests.methods.test_st_fsod import create_method
from tests.tiny_model import build_tiny_detector, create_targets, draw_batch


@pytest.mark.parametrize("name", ["tfa", "defrcn", "st-fsod"])
def test_the_papers_methods_keep_the_top_1000_proposals_and_score_by_softmax(name):
    detector = create_method(method=name, st_rpn=False, classifier="linear").detector
    branch = detector.branch
    with torch.no_grad():
        branch.rpn.objectness.bias.fill_(-10)
        branch.rpn.regressor.bias.copy_(torch.tensor([0, 0, -2, -2]))
        branch.box_head.classifier.weight.zero_()
        branch.box_head.classifier.bias.copy_(torch.tensor([0.195, 0.005, 0.8]).log())
    detections, proposals = detector(torch.zeros(1, 3, 256, 256), [(256, 256)])  # 1,344 points
    assert len(proposals) == len(detections) == 1000 and proposals.scores.max() < 0.001
    assert detections.scores.tolist() == pytest.approx([0.8] * 1000)


def test_sampled_objectness_defaults_to_1000_proposals():
    settings = [{}, {"objectness": "sampled"}, {"objectness": "sampled", "proposals": 5}]
    assert [DetectorSettings(**values).proposals for values in settings] == [4000, 1000, 5]


def test_sampled_objectness_is_the_mean_cross_entropy_of_256_points():
    rpn = SampledPointRPN(4, [8])
    rpn.objectness.bias.data.zero_()
    output = rpn([torch.zeros(1, 4, 64, 64)])
    output.logits.retain_grad()
    loss = rpn.compute_losses(output, create_targets([[16, 8, 48, 40]]))["proposal_score"]
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert ((output.logits.grad < 0).sum(), (output.logits.grad > 0).sum()) == (4, 252)


def test_defrcn_gives_the_backbone_no_gradient_from_the_rpn():
    method = create_method(method="defrcn")
    losses = method(draw_batch(method, 2))
    weight = method.detector.backbone.get_parameter("net.layer3.0.downsample.1.conv.weight")
    rpn_loss = losses["proposal_score"] + losses["proposal_box"]
    assert torch.autograd.grad(rpn_loss, weight, allow_unused=True) == (None,)
    assert torch.autograd.grad(losses["class"], weight)[0].any()


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
def test_decouple_scales_the_update_of_the_backbone_and_not_of_the_heads(optimiser, tmp_path):
    def measure_updates(decouple):
        settings = {"optimiser": optimiser, "learning_rate": 0.1, "steps": 1, "clip": 0, "weight_decay": 0}
        method = create_method(method="defrcn", decouple=decouple, **settings)
        names = ["backbone.net.layer3.0.downsample.1.conv.weight", "branches.0.box_head.classifier.weight"]
        initial = deepcopy(method.detector.state_dict())
        Trainer(method, method.settings, 0).train(tmp_path)
        return torch.stack(
            [(method.detector.state_dict()[name] - initial[name]).abs().max() for name in names]
        )

    assert (measure_updates(0.1) / measure_updates(1)).tolist() == pytest.approx([0.1, 1], rel=0.01)


def test_novel_pretraining_sees_only_novel_shots_and_has_no_base_logit():
    pretraining = NovelPretraining(create_method(method="tfa", classifier="linear", novel_steps=1, focus=1))
    classifier = pretraining.detector.branch.box_head.classifier
    classifier.weight.data.zero_()
    classifier.bias.data.copy_(torch.tensor([0.0, 9, 0]))
    batch = draw_batch(pretraining, 4)
    assert [sample.instances.labels.tolist() for sample in batch.samples] == [[1]] * 4
    assert pretraining(batch)["class"].item() == pytest.approx(math.log(2))


def test_novel_pretraining_changes_only_the_novel_rows(tmp_path):
    method = create_method(build_tiny_detector(novel=0, class_boxes=True), method="tfa", novel_steps=2)
    initial = deepcopy(method.detector.state_dict())
    pretrain_novel_rows(method, tmp_path)
    changed_rows = {
        name.removeprefix("branches.0.box_head."): (weight != initial[name]).nonzero()[:, 0].unique().tolist()
        for name, weight in method.detector.state_dict().items()
        if not torch.equal(weight, initial[name])
    }
    assert changed_rows == {
        "classifier.weight": [2],
        "regressor.weight": [8, 9, 10, 11],
        "regressor.bias": [8, 9, 10, 11],
    }
