"""A stub detector of the boxes that `write_scene` encodes in pixels, and a `model` artifact that uses it."""

import numpy as np
import rasterio
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.model_card import CARD_FILE, ModelCard
from fsodkit.artifacts.store import Workspace
from fsodkit.settings.base import Settings
from fsodkit.settings.detector import DetectorSettings
from fsodkit.structures.instances import Instances
from fsodkit.structures.prediction import Prediction

CLASSES = ("ship", "storage tank")
UTM = "EPSG:32631"
NORTH_UP = Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)


def write_scene(path, size, objects, transform=NORTH_UP, crs=UTM, border_px=0):
    """Objects are `(x0, y0, x1, y1, label, percent score)`. The leftmost `border_px` columns are masked."""
    pixels = np.full((3, size[1], size[0]), 1, np.uint8)
    for number, (x0, y0, x1, y1, label, percent) in enumerate(objects):
        pixels[:, max(y0, 0) : y1, max(x0, 0) : x1] = np.reshape(
            [255 - label, percent, number + 2], (3, 1, 1)
        )
    georeference = {"crs": crs, "transform": transform}
    with rasterio.open(
        path, "w", "GTiff", *size, 3, dtype="uint8", compress="deflate", **georeference
    ) as raster:
        raster.write(pixels)
        if border_px:
            raster.write_mask(np.tile(np.arange(size[0]) >= border_px, (size[1], 1)))
    return path


def create_prediction(boxes, scores, labels=0):
    """Return these detections, with their boxes as the proposals too."""
    detections = Instances.from_boxes(boxes, scores=np.float32(scores), labels=labels)
    return Prediction(detections, np.float32(detections.boxes))


class StubDetector:
    """A runner that detects the visible part of each painted object, and records the images' sizes."""

    batch_size = 2

    def __init__(self):
        self.sizes = []

    def __call__(self, images):
        self.sizes += [image.shape[1::-1] for image in images]
        return [self.predict_image(image) for image in images]

    def predict_image(self, image):
        y, x = np.nonzero(image[..., 0] >= 254)
        red, percent, object_ids = image[y, x].T.astype(int)
        masks = [object_ids == object_id for object_id in np.unique(object_ids)]
        boxes = [(x[mask].min(), y[mask].min(), x[mask].max() + 1, y[mask].max() + 1) for mask in masks]
        first_pixels = [mask.argmax() for mask in masks]
        return create_prediction(boxes, percent[first_pixels] / 100, 255 - red[first_pixels])


class FixedDetector(StubDetector):
    """A runner that gives every image the same detections."""

    def __init__(self, boxes, scores):
        super().__init__()
        self.predict_image = lambda image: create_prediction(boxes, scores)


def use_detector(monkeypatch, runner):
    """Make every model predict with `runner`, without torch."""
    monkeypatch.setattr("fsodkit.inference.model_loader.load_runner", lambda *_: runner)
    return runner


def make_model(data=None, extra=lambda directory: None, **card):
    """A model in the default workspace. `data` is the path of the splits that it claims to come from."""
    ws = Workspace.open(None)
    card = {"classes": CLASSES, "object_px": 20, "largest_px": 40, "min_score": 0.5} | card

    def build(draft):
        (draft.path / CARD_FILE).write_text(ModelCard(detector=DetectorSettings(), **card).model_dump_json())
        extra(draft.path)
        return {}

    inputs = {"data": ws.resolve(data, (), hint="")} if data else {}
    return ws.produce(
        "model", stage="base-train", revision=1, settings=Settings(), build=build, inputs=inputs, force=True
    )
