"""The pretrained models that a model derives from, with their licences and training data."""

import re
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

from timm.models import get_pretrained_cfg

from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.settings.geometry import DEFAULT_SEGMENTER

PRETRAINED_KEY = "pretrained_models"
"""Of the records in an exported card and in an exported manifest's summary."""

_UNKNOWN = "unknown"
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".npz")
_DATASETS = {
    "in1k": "ImageNet-1k",
    "in12k": "ImageNet-12k",
    "in2[12]k": "ImageNet-21k",
    "laion.*": "LAION",
    "datacomp.*": "DataComp",
    "dfn.*": "DFN",
    "webli": "WebLI",
    "openai": "OpenAI's CLIP data",
    "metaclip.*": "MetaCLIP",
    "yfcc.*": "YFCC",
    "ig1b|swag": "Instagram",
    "jft": "JFT",
    "lvd142m": "LVD-142M",
    "lvd1689m": "LVD-1689M",
    "sat493m": "SAT-493M",
    "sa1b": "SA-1B",
}
"""By a pattern of the words in timm's pretrained tags, such as `fb_in22k_ft_in1k`."""


def list_pretrained_models(workspace: Workspace, model: Artifact) -> list[dict[str, str]]:
    """Return the `name`, `role`, `licence`, `training_data` and `url` of each pretrained model in `model`.

    Local weights files and the segmenter are recorded in the manifests of `model` and of the ancestors that
    `workspace` can resolve.
    """
    records = [_describe_backbone(group.detector.backbone) for group in read_card(model).list_groups()]
    for ancestor in _iterate_lineage(workspace, model):
        manifest = ancestor.manifest
        records += manifest.summary.get(PRETRAINED_KEY, [])
        if manifest.settings.get("segmenter") == DEFAULT_SEGMENTER and (
            manifest.summary.get("mined") or read_card(ancestor).dense
        ):
            records.append(_describe_segmenter())
        paths = map(PureWindowsPath, manifest.sources)  # which splits at either separator
        records += [_describe_file(path.name) for path in paths if path.suffix.lower() in _WEIGHT_SUFFIXES]
    unique_records: dict[str, dict[str, str]] = {}
    for record in records:
        unique_records.setdefault(record["name"], record)
    return list(unique_records.values())


def _iterate_lineage(workspace: Workspace, model: Artifact) -> Iterator[Artifact]:
    current: Artifact | None = model
    while current:
        yield current
        link = current.manifest.inputs.get("model")
        is_recorded = PRETRAINED_KEY in current.manifest.summary
        current = workspace.resolve_link(current, link) if link and not is_recorded else None


def _describe_backbone(name: str) -> dict[str, str]:
    config: Any = get_pretrained_cfg(name)
    words = (getattr(config, "tag", None) or "").split("_")
    datasets = [data for word in words for pattern, data in _DATASETS.items() if re.fullmatch(pattern, word)]
    hub_id = getattr(config, "hf_hub_id", None)
    return {
        "name": hub_id or name,
        "role": "backbone, and any rescorer",
        "licence": getattr(config, "license", None) or _UNKNOWN,
        "training_data": ", ".join(datasets) or _UNKNOWN,
        "url": f"https://huggingface.co/{hub_id}" if hub_id else "",
    }


def _describe_segmenter() -> dict[str, str]:
    return {
        "name": DEFAULT_SEGMENTER,
        "role": "segmenter of the training labels; its weights are not included",
        "licence": "apache-2.0",
        "training_data": "SA-1B, SA-V",
        "url": f"https://huggingface.co/{DEFAULT_SEGMENTER}",
    }


def _describe_file(name: str) -> dict[str, str]:
    return {
        "name": name,
        "role": "local weights file, used in place of published weights",
        "licence": _UNKNOWN,
        "training_data": _UNKNOWN,
        "url": "",
    }
