"""`stock_train WEIGHTS SAMPLES CLASSES BATCH STEPS PRECISION`: a training loop on in-memory samples."""

import json
import sys
import time

import numpy as np
import torch

from benchmarks.peers.stock import DEVICE, build_stock_r50_fpn
from fsodkit.settings.detector import DETECTORS


def main(weights: str, samples_path: str, class_count: int, batch: int, steps: int, bf16: bool) -> None:
    samples = np.load(samples_path)
    pixels = torch.from_numpy(samples["pixels"]).to(DEVICE).permute(0, 3, 1, 2).contiguous() / 255
    boxes = torch.from_numpy(samples["box_px"]).float().to(DEVICE)
    sample_indices = torch.from_numpy(samples["sample_indices"])
    labels = torch.from_numpy(samples["label"]).to(DEVICE) % class_count + 1
    targets = [
        {"boxes": boxes[sample_indices == i], "labels": labels[sample_indices == i]}
        for i in range(len(pixels))
    ]
    detector_settings = DETECTORS["r50-fpn"]
    counts = {
        "rpn_post_nms_top_n_train": detector_settings["train_proposals"],
        "box_batch_size_per_image": detector_settings["rois"],
    }
    model = build_stock_r50_fpn(weights, class_count, pixels.shape[-1], **counts).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-5, momentum=0.9)
    started = time.perf_counter()
    for step in range(steps):
        rows = [(step * batch + i) % len(pixels) for i in range(batch)]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
            loss = sum(model([pixels[row] for row in rows], [targets[row] for row in rows]).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if not loss.isfinite():
        sys.exit("The loss is not finite.")
    print(json.dumps({"seconds_per_step": (time.perf_counter() - started) / steps}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:6]), sys.argv[6] == "bf16")
