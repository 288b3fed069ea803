"""`export -o FILE.zip`, and that file as a model."""

import json
import shutil
import stat
import tempfile
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile, ZipInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsodkit
from fsodkit.artifacts.artifact import Artifact
from fsodkit.artifacts.manifest import Manifest, read_manifest, write_manifest
from fsodkit.errors import InputError
from tests.artifacts.resealing import reseal
from tests.artifacts.squares import sets
from tests.artifacts.test_format1_models import TRAINING, assert_detects_as_pinned

SCENE = "data/scenes/c.tif"


def read_members(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=ZIP_DEFLATED):
    with ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def list_files(members, **records):
    """Return `members` with these (size, hash) `records` in the manifest, and its hashes recomputed."""
    manifest = Manifest.model_validate_json(members["manifest.json"])
    fields = json.loads(members["manifest.json"])
    fields["files"] |= records
    fields |= manifest.model_copy(update={"files": manifest.files | records}).compute_hashes()
    return members | {"manifest.json": json.dumps(fields)}


@pytest.fixture
def package(format1_models, cli):
    return cli("export", "--model", "model:default", "-o", "model.zip").path


def test_package_alone_gives_the_detections_of_its_model(package, cli):
    shutil.rmtree("fsodkit-workspace")
    assert_detects_as_pinned(cli, package, "format1_models model:v2")
    assert cli("predict", SCENE, "--model", package, "--set", "precision=fp32", "--json").json["reused"]
    assert cli("show", "detections:v1", "--json").json["lineage"]["inputs"]["model"]["stage"] == "finetune"
    assert cli("verify", package).exit_code == 0
    shutil.rmtree("fsodkit-workspace")
    model = fsodkit.load_model("model.zip")
    assert (model.classes, Path(model)) == (("ship", "bâteau"), package)
    assert not Path("fsodkit-workspace").exists()


def test_package_holds_no_imagery_and_no_absolute_path(format1_models, cli, tmp_path):
    directory = shutil.copytree(format1_models.get_directory("model:v4"), tmp_path / "private dir" / "model")
    manifest = read_manifest(directory)
    changes = {
        "settings": {"segmenter": str(directory / "sam.pt"), "method": r"C:\Users\private dir\m.py:Mine"},
        "summary": {"shot_list": [f"Skipped in {directory}/list.txt: 3"], "classes": ["car/van"]},
        "sources": {"https://example.com/private dir/a.tif": "0"},
        "inputs": {"model": manifest.inputs["model"].model_copy(update={"id": str(directory / "v2")})},
    }
    write_manifest(directory, manifest.model_copy(update=changes))
    reseal(directory)

    members = read_members(cli("export", "--model", directory, "-o", "model.zip").path)
    assert members.keys() == {
        "README.txt",
        "losses.csv",
        "manifest.json",
        "model.json",
        "weights.safetensors",
    }
    assert not [name for name, content in members.items() if b"private dir" in content]
    exported = Artifact.open("model.zip").manifest
    assert exported.settings == {"segmenter": "sam.pt", "method": "m.py:Mine"}
    assert (exported.summary["shot_list"], exported.summary["classes"]) == (["list.txt: 3"], ["car/van"])


def test_card_names_the_pretrained_models(package, cli):
    members = read_members(package)
    records = json.loads(members["model.json"])["pretrained_models"]
    assert [(record["name"], record["licence"], record["training_data"]) for record in records] == [
        ("timm/test_resnet.r160_in1k", "apache-2.0", "ImageNet-1k"),
        ("test_resnet.safetensors", "unknown", "unknown"),
    ]
    assert "training data: ImageNet-1k" in members["README.txt"].decode()
    assert cli("show", package, "--json").json["summary"]["pretrained_models"] == records
    again = cli("export", "--model", package, "-o", "again.zip", "-w", "other").path
    assert again.read_bytes() == package.read_bytes()


def test_evaluate_and_a_pipeline_find_the_test_set_of_a_package(package, cli):
    expected = cli("evaluate", "--model", "model:default", "--json").json["metrics"]
    assert cli("evaluate", "--model", package, "--json").json["metrics"] == expected
    Path("pipeline.toml").write_text('[evaluate]\nmodel = "model.zip"\n')
    result = cli("run", "pipeline.toml")
    assert result.path and "Reusing evaluation:" in result.stderr


def test_ttl_needs_the_imagery_of_a_package(package, cli):
    refused = cli("ttl", "--model", package, *TRAINING)
    assert refused.exit_code == 2
    assert "model.zip was exported without its shots" in refused.stderr
    assert cli("export", "--model", "model:default", "-o", package, "--include-imagery").path
    adapted = cli("ttl", SCENE, "--model", package, *TRAINING, "-w", "other").path
    assert len(list(adapted.glob("shots/*.png"))) == 4


def test_finetune_and_find_start_from_a_package(format1_models, cli):
    package = cli("export", "--model", "model:base", "-o", "base.zip").path
    tuned = cli("finetune", "--model", package, "--shots", 1, *TRAINING, "--json").json
    assert_detects_as_pinned(cli, tuned["id"], "format1_models model:v1", label="ship")
    options = ("--steps", 2, "--segmenter", "none", *sets("finetune.mining_rounds=0"), "-w", "other")
    assert cli(
        "find", "data/scenes/a.tif", "--examples", "data/examples.csv", "--model", package, *options
    ).path
    assert cli("show", "model:v1", "-w", "other", "--json").json["lineage"]["inputs"]["model"]["id"] == str(
        package
    )


def test_zipped_model_directory_loads_without_its_unlisted_members(package):
    members = {f"ships/v1/{name}": content for name, content in read_members(package).items()}
    link = ZipInfo("ships/v1/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    write_members("zipped.ZIP", members | {"../outside.txt": "x", "__MACOSX/._manifest.json": "", link: ".."})
    artifact = Artifact.open("zipped.ZIP")
    assert artifact.digest == Artifact.open(package).digest
    assert {path.name for path in artifact.path.iterdir()} == read_members(package).keys()
    assert not (artifact.path.parent / "outside.txt").exists()


def test_damaged_or_foreign_archive_is_refused(package, cli, tmp_path, monkeypatch):
    members = read_members(package)
    weights = members["weights.safetensors"]
    newer = json.loads(members["manifest.json"]) | {"format": 2, "needs_fsodkit": "9.0"}
    cases = {
        "it has 0 files named manifest.json": {"a.tif": ""},
        "bad.zip/manifest.json is damaged": {"manifest.json": "{}"},
        "Upgrade to fsodkit 9.0": {"manifest.json": json.dumps(newer)},
        "it holds a splits artifact": {
            "manifest.json": Path("fsodkit-workspace/splits/v1/manifest.json").read_bytes()
        },
        "weights.safetensors has changed": members | {"weights.safetensors": weights[:-1] + b"?"},
        f"expected at most {len(weights):,}": members | {"weights.safetensors": weights * 2},
        "a.txt is missing": list_files(members, **{"a.txt": (1, "0")}),
        "points outside the artifact": list_files(members, **{"../a.txt": (1, "0")}) | {"../a.txt": "x"},
        "would extract to": list_files(members, large=(1 << 40, "0")),
        "conflicts with another file": list_files(members, **{"model.json/a": (1, "0")})
        | {"model.json/a": "x"},
    }
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    def assert_refused(message, name="bad.zip"):
        result = cli("predict", SCENE, "--model", name)
        assert result.exit_code == 2
        assert message in result.stderr and name in result.stderr
        assert not any(temporary_directory.iterdir())

    for message, content in cases.items():
        write_members("bad.zip", content)
        assert_refused(message)
    write_members("bad.zip", members, ZIP_BZIP2)
    assert_refused("a method other than deflate")
    Path("bad.zip").write_bytes(package.read_bytes()[:-100])
    assert_refused("is not a readable model archive")
    Path("model.onnx").touch()
    assert_refused("is an ONNX graph", "model.onnx")


def test_any_changed_byte_of_the_directory_is_refused_or_harmless(package):
    content = package.read_bytes()
    digest = Artifact.open(package).digest

    @given(st.integers(1, 330), st.integers(1, 255))
    def check(offset, mask):
        changed = bytearray(content)
        changed[-offset] ^= mask
        path = Path(f"changed-{offset}-{mask}.zip")
        path.write_bytes(changed)
        try:
            assert Artifact.open(path).digest == digest
        except InputError as error:
            assert path.name in str(error)

    check()


def test_output_replaces_neither_its_input_nor_a_foreign_file(package, cli):
    assert "this is an input" in cli("export", "--model", package, "-o", package, "--overwrite").stderr
    package.write_text("the user's")
    assert cli("export", "-o", package).exit_code == 2
    assert package.read_text() == "the user's"
    assert fsodkit.export("model.zip", model="model:base", overwrite=True) == package
    assert Artifact.open(package).manifest.stage == "base-train"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.pt"], "Give -o a .zip or .onnx file"),
        (["model.zip", "--tile-size", 640], "--tile-size does not apply to a .zip file"),
        (["model.onnx", "--include-imagery"], "--include-imagery does not apply to a .onnx file"),
        (["model.onnx", "--tile-size", 9000], "to 9000 px, expected 64-2048"),
        (["model.onnx", "--geometry", "oriented"], "has not learned oriented boxes"),
    ],
)
def test_invalid_options_are_refused(format1_models, cli, arguments, message):
    result = cli("export", "--model", "model:default", "-o", *arguments)
    assert (result.exit_code, Path(arguments[0]).exists()) == (2, False)
    assert message in result.stderr
