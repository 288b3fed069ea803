"""`merge_boxes.py [BOXES]`: time the merge of detections across window seams.

The input simulates a dense car park: a jittered box and a low-score false positive per car and window.
Exits 1 if a car is lost or duplicated.
"""

import json
import math
import sys
import time

import numpy as np

from fsodkit.inference.merge import merge_detections, rescore_unmatched_fragments
from fsodkit.inference.planning import plan_windows
from fsodkit.structures.boxes import Floats, Ints, compute_areas, intersect_boxes
from fsodkit.structures.instances import Instances
from fsodkit.structures.spatial_index import find_intersecting_pairs

WINDOW = 1280
OVERLAP = 200
CAR_SIZE_PX = np.array([20, 44])
PITCH_PX = np.array([23, 47])


def generate_car_park(boxes: int) -> tuple[int, Instances, Ints, Floats]:
    """Return the car count, N >= `boxes` detections, their (N,) window indices and the (W, 4) windows."""
    rng = np.random.default_rng(0)
    size_px = math.ceil(math.sqrt(boxes / 2 * PITCH_PX.prod()) * (1 - OVERLAP / WINDOW)) + OVERLAP
    corners = np.stack(np.meshgrid(*(np.arange(0, size_px - step, step) for step in PITCH_PX)), -1).reshape(
        -1, 2
    )
    cars = np.hstack([corners, corners + CAR_SIZE_PX]).astype(float)
    windows = plan_windows(size_px, size_px, 1, WINDOW, OVERLAP).astype(float)
    pairs = find_intersecting_pairs(cars, windows, np.zeros(len(cars), int), np.zeros(len(windows), int))
    car_indices, window_indices = np.concatenate(list(pairs), axis=1)
    true_boxes = intersect_boxes(cars[car_indices], windows[window_indices]) + rng.uniform(
        -2, 2, (len(car_indices), 4)
    )
    false_boxes = true_boxes + np.tile(rng.uniform(-20, 20, (len(car_indices), 2)), 2)
    scores = np.concatenate([rng.uniform(0.6, 1, len(car_indices)), rng.uniform(0.01, 0.1, len(car_indices))])
    window_indices = np.tile(window_indices, 2)
    clipped_boxes = intersect_boxes(np.concatenate([true_boxes, false_boxes]), windows[window_indices])
    has_area = compute_areas(clipped_boxes) > 0
    return (
        len(cars),
        Instances.from_boxes(clipped_boxes[has_area], scores=scores[has_area]),
        window_indices[has_area],
        windows,
    )


def main(count: int = 100_000) -> None:
    cars, boxes, window_indices, windows = generate_car_park(count)
    started = time.perf_counter()
    scene = np.concatenate([windows[0, :2], windows[-1, 2:]])
    merged = merge_detections(boxes, window_indices, windows)
    scores = rescore_unmatched_fragments(merged, scene, OVERLAP)
    object_count = int((scores >= 0.5).sum())
    seconds = time.perf_counter() - started
    if object_count != cars:
        sys.exit(f"The merge produced {object_count:,} objects for {cars:,} cars.")
    print(
        json.dumps(
            {"boxes": len(boxes), "windows": len(windows), "objects": object_count, "seconds": seconds}
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
