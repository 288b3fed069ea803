"""A scene with a grid of 100 objects, and detections of it with known errors."""

import numpy as np

from benchmarks.review_driver import store_detections
from fsodkit.artifacts.store import Workspace
from fsodkit.review.server import open_session
from fsodkit.review.session import StageOptions
from fsodkit.scenes.sources import find_scenes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from tests.stub_detector import write_scene

BOXES = [(x, y, x + 20, y + 20) for y in range(20, 500, 50) for x in range(20, 500, 50)]
MISSED = BOXES[11]
FAINT = BOXES[12]
"""Its detection scores 0.3."""
FALSE_POSITIVE = (45, 45, 65, 65)
"""It scores 0.6, and the other detections 0.9."""


def write_harbour(directory):
    """Write `scene.tif`, and return its detections as an artifact in `workspace`."""
    path = write_scene(directory / "scene.tif", (512, 512), [(*box, 0, 90) for box in BOXES])
    boxes = [box for box in (*BOXES, FALSE_POSITIVE) if box != MISSED]
    scores = [{FAINT: 0.3, FALSE_POSITIVE: 0.6}.get(box, 0.9) for box in boxes]
    detections = Dataset(find_scenes(path), ("boat",), Instances.from_boxes(boxes, scores=scores))
    return store_detections(directory / "workspace", detections)


def open_review(directory, *sources, **arguments):
    options = StageOptions(
        [str(directory / name) for name in sources or ["scene.tif"]], Workspace.open(directory / "workspace")
    )
    return open_session(options, **{"edits": directory / "edits.gpkg"} | arguments)


def list_boxes(session, role):
    """Return the sorted boxes of a layer, read again from the file."""
    session.refresh(force=True)
    return sorted(feature.box for feature in session.edits.list_features() if feature.role == role)


def get_centre(box):
    return np.reshape(box, (2, 2)).mean(0).tolist()
