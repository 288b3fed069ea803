"""`export`: a model in, one file out."""

import logging
from functools import partial
from pathlib import Path

from fsodkit.artifacts.schemas.model_card import read_card
from fsodkit.artifacts.store import Ref, Workspace
from fsodkit.deployment.graph_spec import GraphSpec, build_deepness_metadata
from fsodkit.errors import InputError
from fsodkit.formats.writers.output_file import OutputFile
from fsodkit.formats.writers.output_ledger import get_ledger_directory
from fsodkit.settings.export import ExportSettings
from fsodkit.stages.predict import resolve_model
lazy from fsodkit.deployment.onnx_file import write_onnx
lazy from fsodkit.deployment.package import write_package
lazy from fsodkit.deployment.provenance import PRETRAINED_KEY, list_pretrained_models

log = logging.getLogger(__name__)

_SETTING_NAMES = {".zip": {"include_imagery"}, ".onnx": {"tile_size", "geometry"}}
"""The settings of each format, by suffix."""


def export(
    output: str | Path,
    *,
    model: Ref = None,
    overwrite: bool = False,
    settings: ExportSettings | None = None,
    workspace: Workspace | str | Path | None = None,
) -> Path:
    """Write a model as one file, and return that file's absolute path.

    Args:
        output: A `.zip`, which every stage accepts as a model, or an `.onnx` graph for other runtimes.
        model: By default, the latest.
        overwrite: Replace `output` even if it was edited or was not written from this workspace.
    """
    workspace = Workspace.open(workspace)
    settings = settings or ExportSettings()
    output = Path(output).expanduser().absolute()
    _check_format(output, settings)
    model = workspace.check_integrity(resolve_model(workspace, model))
    card = read_card(model)
    file = OutputFile(output, get_ledger_directory(workspace.root), model.list_paths(), overwrite)
    file.check()
    spec = GraphSpec.from_card(card, settings) if output.suffix.lower() == ".onnx" else None

    pretrained = list_pretrained_models(workspace, model)
    exported_card = card.model_dump(mode="json") | {PRETRAINED_KEY: pretrained}
    if spec:
        log.info("Tracing the model on a tile of %d px", spec.tile_size)
        metadata = build_deepness_metadata(card, spec) | {"fsodkit_card": exported_card}
        file.write(partial(write_onnx, model=model, spec=spec, metadata=metadata))
    else:
        file.write(lambda path: write_package(path, model, exported_card, settings.include_imagery))
    for record in pretrained:
        log.info("Derives from %(name)s (licence: %(licence)s; trained on: %(training_data)s)", record)
    log.info("Wrote %s", output)
    return output


def _check_format(output: Path, settings: ExportSettings) -> None:
    suffix = output.suffix.lower()
    if suffix not in _SETTING_NAMES:
        raise InputError(f"{output}: unknown model format '{output.suffix}'. Give -o a .zip or .onnx file.")
    if unused := settings.model_dump(exclude_defaults=True).keys() - _SETTING_NAMES[suffix]:
        raise InputError(f"--{min(unused).replace('_', '-')} does not apply to a {suffix} file. Omit it.")
