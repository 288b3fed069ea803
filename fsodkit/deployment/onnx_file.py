"""Writing a model as one ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset18

from fsodkit.artifacts.store import Artifact
from fsodkit.deployment.graph import load_tile_detector
from fsodkit.deployment.graph_spec import GraphSpec
from fsodkit.errors import InputError
from fsodkit.process import pause_garbage_collection

_OPSET = 18
_MAX_WEIGHT_BYTES = 1500 << 20
"""Beyond this, the exporter moves the weights to a second file: a protobuf message is limited to 2 GiB."""


@pause_garbage_collection()
def write_onnx(path: Path, model: Artifact, spec: GraphSpec, metadata: Mapping[str, Any]) -> None:
    """Write the graph of `model`, with its weights, to `path`. Values of `metadata` are stored as JSON."""
    module = load_tile_detector(model, spec)
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"The weights exceed the {_MAX_WEIGHT_BYTES >> 20} MiB that one .onnx file holds. Export a .zip."
        )
    tile = torch.zeros(1, spec.band_count, spec.tile_size, spec.tile_size)
    with torch.no_grad(), _suppress_exporter_messages():
        traced = torch.export.export(module, (tile,))
        program = torch.onnx.export(
            traced,
            input_names=["images"],
            output_names=["detections"],
            opset_version=_OPSET,
            custom_translation_table={
                torch.ops.aten.sort.stable: _translate_stable_sort,
                torch.ops.aten.isin.Tensor_Tensor: _translate_isin,
            },
            verbose=False,
        )
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # The nodes' stack traces contain absolute paths.
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(path, external_data=False)


def _translate_stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Return the ONNX form of `torch.sort` for one-dimensional `values`. Equal integers keep their order."""
    count = opset18.Size(values)
    keys = values
    if values.dtype.is_integer():  # OpenVINO's `TopK` is not stable, so the keys are made unique.
        offsets = opset18.Mul(opset18.Range(0, count, 1), -1 if descending else 1)
        keys = opset18.Add(opset18.Mul(values, count), offsets)
    _, order = opset18.TopK(keys, opset18.Shape(values), largest=descending)
    return opset18.Gather(values, order), order


def _translate_isin(elements: Any, test_elements: Any) -> Any:
    """Return the ONNX form of `torch.isin`, for one-dimensional `test_elements`."""
    matches = opset18.Equal(opset18.Unsqueeze(elements, [-1]), test_elements)
    counts = opset18.ReduceSum(opset18.CastLike(matches, elements), [-1], keepdims=False)
    return opset18.Greater(counts, 0)


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """Hide the exporter's warnings and log messages, none of which a user can act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
