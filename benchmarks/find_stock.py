"""`python -m benchmarks.find_stock`: a baseline that fine-tunes torchvision's R50-FPN on `find`'s examples.

It trains for a fixed time on flipped and rotated crops around the examples. As in any standard trainer,
unlabelled objects count as background.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from benchmarks.find import draw_examples, score_detections
from benchmarks.find_cases import TEST
from benchmarks.peers.stock import DEVICE, build_stock_r50_fpn
from fsodkit.scenes.reader import Scene
from fsodkit.settings.training import TrainingSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.sample import Pixels
from fsodkit.training.images import LabelledImage
from fsodkit.training.samplers import BalancedSampler
from fsodkit.training.transforms import crop_random_object

CROP_SIZE = 192
BATCH_SIZE = 2
WARMUP_STEPS = 10


def to_tensor(pixels: Pixels) -> torch.Tensor:
    return torch.from_numpy(pixels).to(DEVICE).permute(2, 0, 1) / 255


def build_target(instances: Instances) -> dict[str, torch.Tensor]:
    """Return the torchvision target of `instances`, without ignore regions. Label 0 is background."""
    objects = instances[~instances.ignore]
    return {
        "boxes": torch.as_tensor(objects.boxes, dtype=torch.float32, device=DEVICE),
        "labels": torch.as_tensor(objects.labels + 1, dtype=torch.int64, device=DEVICE),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=TEST)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ground_truth = TEST[args.case](Path(tempfile.gettempdir()))
    rng = np.random.default_rng(args.seed)
    example_ids = draw_examples(ground_truth, np.ones(len(ground_truth.instances), bool), rng)
    images = []
    for image, boxes in zip(
        ground_truth.images, ground_truth.instances.split_by_image(len(ground_truth.images)), strict=True
    ):
        with Scene(image.path) as scene:
            pixels = scene.picture((0, 0, scene.width, scene.height))[0]
        images.append(LabelledImage.from_array(pixels, boxes[np.isin(boxes.ids, example_ids)]))
    sampler = BalancedSampler.from_classes(images, range(len(ground_truth.classes)), 1)
    settings = TrainingSettings(focus=1)

    weights = hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors")
    options = {"box_batch_size_per_image": 128, "box_detections_per_img": 1000, "box_score_thresh": 0.001}
    model = build_stock_r50_fpn(weights, len(ground_truth.classes), CROP_SIZE, **options).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], momentum=0.9)
    started = time.perf_counter()
    steps = 0
    while (progress := (time.perf_counter() - started) / args.seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = (
            0.005 * min(steps / WARMUP_STEPS, 1) * (0.1 if progress > 0.8 else 1)
        )
        batch = [crop_random_object(sampler, settings, CROP_SIZE, rng) for _ in range(BATCH_SIZE)]
        inputs = [to_tensor(sample.image) for sample in batch]
        losses = model(inputs, [build_target(sample.instances) for sample in batch])
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()

    detections = []
    for index, labelled_image in enumerate(images):
        model.transform.min_size = (min(labelled_image.width, labelled_image.height),)
        model.transform.max_size = 10_000
        with torch.no_grad():
            prediction = {
                name: column.cpu()
                for name, column in model.eval()([to_tensor(labelled_image.read())])[0].items()
            }
        detections.append(
            Instances.from_boxes(
                prediction["boxes"],
                scores=prediction["scores"],
                labels=prediction["labels"] - 1,
                image_indices=index,
            )
        )
    metrics = score_detections(Instances.concatenate(detections), ground_truth, example_ids, 0.5)
    print(json.dumps({"case": args.case, "steps": steps, **metrics}))


if __name__ == "__main__":
    main()
