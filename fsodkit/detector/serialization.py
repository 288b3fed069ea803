"""A detector's weights as a safetensors file.
The stored keys do not follow the names of Python attributes."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from fsodkit.detector.calibration import PrototypeCalibration
from fsodkit.detector.dense.model import DenseDetector
from fsodkit.detector.model import Detector
from fsodkit.detector.rescoring import DiscriminantRescorer
from fsodkit.errors import FsodkitError, InputError

_BRANCH_KEYS = {
    "neck": "neck",
    "rpn_input": "proposer_input",
    "box_input": "box_input",
    "rpn": "proposer",
    "novel_rpn": "novel_proposer",
    "box_head": "box_head",
}
_RESCORER_KEYS: dict[type, dict[str, str]] = {
    PrototypeCalibration: {"net": "calibration.net", "prototypes": "calibration.prototypes"},
    DiscriminantRescorer: {
        "extractor.backbone": "second_opinion.trunk",
        "background": "second_opinion.ground",
        "directions": "second_opinion.directions",
    },
}


def get_stored_keys(detector: Detector | DenseDetector) -> dict[str, str]:
    """Return the stored key for each name in the `state_dict` of `detector`."""
    if isinstance(detector, DenseDetector):
        return {name: name for name in detector.state_dict()}
    prefixes = {"backbone": "backbone"}
    for index, branch in enumerate(detector.branches):
        owner = "" if branch is detector.branch else "base_heads."
        prefixes |= {f"branches.{index}.{path}": owner + key for path, key in _BRANCH_KEYS.items()}
    for index, rescorer in enumerate(detector.rescorers):
        prefixes |= {f"rescorers.{index}.{path}": key for path, key in _RESCORER_KEYS[type(rescorer)].items()}

    def rename(name: str) -> str:
        path = next(path for path in prefixes if f"{name}.".startswith(f"{path}."))
        return prefixes[path] + name.removeprefix(path)

    return {name: rename(name) for name in detector.state_dict()}


def write_weights(detector: Detector | DenseDetector, path: Path) -> None:
    """Write the weights of `detector` to `path`, unless one is not finite."""
    # The training loop stops at a loss that is not finite, but no loss follows the last step.
    if not all(weight.isfinite().all() for weight in detector.parameters()):
        raise FsodkitError(
            "Training diverged in its last step: the weights are not finite. No model was written. "
            "Try a lower --set learning_rate, or --set precision=fp32."
        )
    keys = get_stored_keys(detector)
    path.write_bytes(
        save({keys[name]: tensor.cpu().contiguous() for name, tensor in detector.state_dict().items()})
    )


def load_weights(detector: Detector | DenseDetector, path: Path) -> None:
    """Load the file `path` into `detector`. Every weight must be there, with its shape, and no other."""
    names = {key: name for name, key in get_stored_keys(detector).items()}
    try:
        detector.load_state_dict({names.get(key, key): tensor for key, tensor in load_file(path).items()})
    except (OSError, SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} does not fit its model ({cause}). Copy it again.") from error
