"""Few-shot object detection in aerial and satellite imagery.

`load_model` gives a model that predicts on arrays and rasters, and each stage of the command line is a
function of its name. They are imported on first use.
"""

lazy from fsodkit.api.detections import Detections, load_detections
lazy from fsodkit.api.model import Model, load_model
lazy from fsodkit.stages.base_train import base_train
lazy from fsodkit.stages.count import count
lazy from fsodkit.stages.evaluate import evaluate
lazy from fsodkit.stages.export import export
lazy from fsodkit.stages.find import find
lazy from fsodkit.stages.finetune import finetune
lazy from fsodkit.stages.predict import predict
lazy from fsodkit.stages.prepare_splits import prepare_splits
lazy from fsodkit.stages.tile import tile
lazy from fsodkit.stages.ttl import ttl

__version__ = "0.1.0"
__all__ = [
    "Detections",
    "Model",
    "base_train",
    "count",
    "evaluate",
    "export",
    "find",
    "finetune",
    "load_detections",
    "load_model",
    "predict",
    "prepare_splits",
    "tile",
    "ttl",
]
