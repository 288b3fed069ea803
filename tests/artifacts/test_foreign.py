"""An untrusted artifact runs no code and refers to no outside file, even if its hashes are valid."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil

from tests.artifacts.resealing import reseal
from tests.artifacts.squares import SMALL_DETECTOR, SMALL_VIEWS

SCENE = "data/scenes/c.tif"
TRAINING = ("--steps", 1, *SMALL_VIEWS)
USES = {
    "splits:v1": ("tile", "--data"),
    "model:v2": ("ttl", SCENE, *TRAINING, "--model"),
    "model:v3": ("evaluate", "--force", "--model"),
}


class Marker:
    """Creates a file if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def edit_json(path, change):
    fields = json.loads(path.read_bytes())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.fixture
def get_rejection_message(format1, cli, tiny_weights):
    """Run a command on an artifact, and return its error message."""
    uses = USES | {
        "tiles:v1": ("base-train", "--backbone", tiny_weights, *TRAINING, *SMALL_DETECTOR, "--data")
    }

    def use(id):
        before = set(Path().glob("*")) | set(format1.root.glob("[a-z]*/*"))
        result = cli(*uses[id], id)
        assert (result.exit_code, result.stdout) == (2, ""), result.stderr
        assert set(Path().glob("*")) | set(format1.root.glob("[a-z]*/*")) == before
        return result.stderr

    return use


@pytest.mark.parametrize("name", ["../../../../data/scenes/a.tif", "{scenes}/a.tif", "..\\a.tif", "C:a.tif"])
def test_tile_path_cannot_escape_the_artifact(format1, get_rejection_message, name):
    folder = format1.get_directory("tiles:v1")
    name = name.format(scenes=Path("data/scenes").absolute())
    edit_json(folder / "annotations.json", lambda coco: coco["images"][0].update(file_name=name))
    reseal(folder)
    assert "could point outside the artifact" in get_rejection_message("tiles:v1")


@pytest.mark.parametrize("name", ["a_0_0.tif", "a_0_0.tif.msk", "a_0_0.tif.ovr"])
def test_tile_cannot_be_a_renamed_vrt(format1, get_rejection_message, name):
    folder = format1.get_directory("tiles:v1")
    rasterio.shutil.copy(Path(SCENE).absolute(), folder / "images" / name, driver="VRT")
    reseal(folder)
    assert f"{name} is not a TIFF, PNG or JPEG file" in get_rejection_message("tiles:v1")


def test_scene_id_cannot_cause_path_traversal(format1, get_rejection_message, tmp_path):
    folder = format1.get_directory("splits:v1")
    edit_json(folder / "splits.json", lambda splits: splits["images"][0].update(id=str(tmp_path / "stray")))
    reseal(folder)
    assert "could point outside the artifact" in get_rejection_message("splits:v1")


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("id", "name"),
    [
        ("splits:v1", "objects.npz"),
        ("tiles:v1", "images"),
        ("tiles:v1", "images/a_0_0.tif"),
        ("model:v2", "manifest.json"),
        ("model:v2", "weights.safetensors"),
        ("model:v2", "shots/0.png"),
    ],
)
def test_symbolic_link_is_never_followed(format1, get_rejection_message, tmp_path, id, name, listed):
    folder = format1.get_directory(id)
    outside = (folder / name).rename(tmp_path / "outside")
    if not listed and name != "manifest.json":
        reseal(folder)
    (folder / name).symlink_to(outside)
    message = get_rejection_message(id)
    assert "is a link" in message or "images/a_0_0.tif is missing" in message


@pytest.mark.parametrize(
    ("id", "name"),
    [
        ("splits:v1", "objects.npz"),
        ("model:v2", "model.json"),
        ("model:v2", "weights.safetensors"),
        ("model:v2", "shots/0.png"),
        ("model:v2", "shots/shots.json"),
        ("model:v3", "stream.npz"),
    ],
)
def test_a_pickle_is_never_loaded(format1, get_rejection_message, id, name):
    path = format1.get_directory(id) / name
    if path.suffix == ".npz":
        with np.load(path) as file:
            arrays = dict(file)
        np.savez(path, **arrays | {"label": np.array([Marker()], object)})
    else:
        path.write_bytes(pickle.dumps(Marker()))
    reseal(format1.get_directory(id))
    assert str(format1.get_directory(id)) in get_rejection_message(id)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["local-dir:{folder}", "{folder}/model.safetensors", "os.system"])
def test_model_card_accepts_only_built_in_timm_backbones(
    format1, get_rejection_message, tiny_weights, tmp_path, name
):
    (tmp_path / "config.json").write_text('{"architecture": "test_resnet", "pretrained_cfg": {}}')
    shutil.copy(tiny_weights, tmp_path / "model.safetensors")
    folder = format1.get_directory("model:v2")
    name = name.format(folder=tmp_path)
    edit_json(folder / "model.json", lambda card: card["detector"].update(backbone=name))
    reseal(folder)
    assert f"'{name}' is neither a timm model" in get_rejection_message("model:v2")


@pytest.mark.parametrize("place", ["{outside}", "..:outside", "splits:../../outside"])
def test_input_link_cannot_escape_the_workspace(format1, tmp_path, place):
    outside = format1.get_directory("splits:v1").rename(tmp_path / "outside")
    folder = format1.get_directory("tiles:v1")
    link = {"id": place.format(outside=outside), "path": str(outside)}
    edit_json(folder / "manifest.json", lambda manifest: manifest["inputs"]["splits"].update(link))
    assert format1.find_ancestor(format1.resolve(folder, (), hint=""), "splits") is None


@pytest.mark.parametrize("id", [*USES, "tiles:v1"])
def test_newer_format_is_rejected_by_every_command(format1, get_rejection_message, cli, id):
    edit_json(
        format1.get_directory(id) / "manifest.json", lambda m: m.update(format=2, needs_fsodkit="3.1.0")
    )
    for message in (
        get_rejection_message(id),
        cli("show", id).stderr,
        cli("verify").stderr,
        cli("list").stderr,
    ):
        assert "Upgrade to fsodkit 3.1.0 or later" in message
