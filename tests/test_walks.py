"""The manual's commands and Python, as written, on miniature data with a tiny backbone and one step."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely

from fsodkit import __version__, load_detections
from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.detector import backbone
from fsodkit.formats.labels import read_labels
from fsodkit.formats.presets import load_presets
from fsodkit.scenes.reader import Scene
from fsodkit.synthetic.scenes import write_synthetic_dataset
from tests.label_files import write
from tests.miniatures import write_miniature

ROOT = Path(__file__).parents[1]
SINGLE_RUN_ARGS = ("--set", "matrix.shots=10", "--set", "matrix.seed=0")
EXTRA_ARGS_BY_PIPELINE = {"my.toml": ("--set", "matrix.split=2", "--set", "finetune.steps=1")}
COMMAND_PATTERN = r"^ *(?:\w+=\$\()?fsodkit (.*?)\)?$"  # alone on its line, or as `name=$(fsodkit ...)`


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def save_layer(name, box_px, convert=lambda shapes: shapes, **fields):
    with Scene("scene.tif") as scene:
        georeference = scene.georeference
    shapes = shapely.to_wkb(
        convert(shapely.transform(shapely.box(*np.transpose(box_px)), georeference.to_map))
    )
    columns = [np.array(values, object) for values in fields.values()]
    pyogrio.raw.write(name, shapes, columns, [*fields], crs=georeference.crs, geometry_type="Unknown")


@pytest.fixture
def run_page(cli, tmp_path, monkeypatch):
    """Return a function that runs a page's commands in a directory with the files that they name."""
    create_timm = backbone.create_timm_model
    monkeypatch.setattr(
        backbone, "create_timm_model", lambda _, __, **options: create_timm("test_resnet", False, **options)
    )
    monkeypatch.setattr("fsodkit.runtime.device.Runtime.work_budget", 0.0005)
    monkeypatch.setattr("fsodkit.methods.from_examples.method._STEP_COUNT", 2)
    monkeypatch.setattr("fsodkit.stages.from_examples.load_segmenter", lambda *_: None)
    write_miniature("nwpu", tmp_path / "miniature", per_class=20).rename("NWPU-VHR-10")
    write_synthetic_dataset(tmp_path, scenes=12, size=384, seed=1)
    shutil.copy("images/scene_000.tif", "scene.tif")
    shutil.copy("images/scene_001.tif", "other.tif")
    for name in ("scenes", "photos"):
        Path(name).mkdir()
        shutil.copy("scene.tif", name)
    ground_truth = read_labels(["images"], "labels.json").dataset.instances
    for name in ("boxes.gpkg", "checked.gpkg"):
        save_layer(name, ground_truth.boxes[ground_truth.image_indices == 0][:3])
    for name, box in {
        "wrong.gpkg": (0, 0, 9, 9),
        "area.gpkg": (0, 0, 200, 384),
        "plot.gpkg": (0, 0, 384, 384),
        "harbour.geojson": (9, 9, 99, 99),
    }.items():
        save_layer(name, [box])

    def run(page, language="sh"):
        results = []
        for line in re.findall(COMMAND_PATTERN, "".join(read_code_blocks(page, language)), re.M):
            args = shlex.split(os.path.expandvars(line), comments=True)
            if args[0] == "run":
                args += [*SINGLE_RUN_ARGS, *EXTRA_ARGS_BY_PIPELINE.get(args[1], ())]
            results.append(cli(*args))
            expected_exit_code = 3 if "--fail-under" in args else 0
            assert results[-1].exit_code == expected_exit_code, (line, results[-1].stderr)
        return results

    return run


def test_readme_commands(run_page):
    assert len(run_page("README.md")) == 8
    assert pyogrio.read_info("found.gpkg")["features"] == 3
    assert Path("found.csv").read_text(encoding="utf-8-sig").startswith("image,label,score,")


def test_find_page_commands(run_page):
    save_layer("points.gpkg", [(100, 100, 110, 110)], convert=shapely.centroid)
    first, trial, whole, lower, second, _, _, points = run_page("docs/find.md")
    assert first.path == whole.path != second.path and "Reusing detections:v1" in lower.stderr
    assert "Reusing model:v1" in trial.stderr and "Wrote model:v2" in second.stderr
    assert "Continuing" in second.stderr and "learning from 1 of" in points.stderr
    assert pyogrio.read_info("other.gpkg")["crs"] == "EPSG:32631"


def test_research_and_reference_page_commands(run_page, cli, monkeypatch):
    *_, table, custom = run_page("docs/research.md")
    assert "Wrote model" not in table.stderr
    assert "finetune + ttl" in (table.path / "table.md").read_text(encoding="utf-8")
    assert custom.path.name == "v2"
    assert run_page("docs/predict.md")
    perfect = [row | {"score": 1} for row in json.loads(Path("labels.json").read_bytes())["annotations"]]
    Path("found.json").write_text(json.dumps(perfect), encoding="utf-8")
    _, _, external, *_ = run_page("docs/evaluate.md")
    assert json.loads((external.path / "metrics.json").read_bytes())["all"]["ap50"] == 1

    monkeypatch.setenv("URL_A", "scene.tif")
    monkeypatch.setenv("URL_B", "other.tif")
    save_layer("labels.gpkg", [(9, 9, 40, 40)], label=["ship"])
    assert run_page("docs/artifacts.md")
    assert run_page("docs/scenes.md")


def test_adding_classes_page_commands(run_page, cli):
    assert cli("find", "scene.tif", "--examples", "boxes.gpkg", "--quiet").path
    first_classes = json.loads(Path("fsodkit-workspace/model/v1/model.json").read_bytes())["classes"]
    shutil.move("fsodkit-workspace/model/v1", "my-model")
    *_, model = run_page("docs/adding-classes.md")
    assert json.loads((model.path / "model.json").read_bytes())["classes"] == [
        *first_classes,
        "plane",
        "court",
    ]


def test_labels_page_commands(run_page):
    Path("NWPU-VHR-10").rename("my-dataset")
    Path("boxes.gpkg").unlink()
    save_layer("boxes.gpkg", [(9, 9, 40, 40), (50, 50, 90, 90)], kind=["ship", "tank"])
    for subset, scene in (("train", "scene.tif"), ("val", "other.tif")):
        write(Path("export/labels", subset, scene).with_suffix(".txt"), "0 0.5 0.5 0.1 0.1")
        Path("export/images", subset).mkdir(parents=True)
        shutil.copy(scene, Path("export/images", subset))
    write(Path("export/data.yaml"), "train: images/train\nval: images/val\nnames: [ship]\n")
    directory, layer, export = (read_splits(result.path) for result in run_page("docs/labels.md"))
    assert {image.id: image.subset for image in export.images} == {"scene": "train", "other": "test"}
    assert directory.novel == ("ship", "harbor")
    assert (layer.classes, layer.novel) == (("ship", "tank"), ("ship",))

    Path("labels.csv").write_text(*read_code_blocks("docs/labels.md", "csv"), encoding="utf-8")
    scenes = [shutil.copy("scene.tif", name) for name in ("harbour.tif", "open-sea.tif")]
    table = read_labels(scenes, "labels.csv", unlabelled="skip").dataset
    assert (len(table.images), table.instances.boxes.tolist()) == (2, [[203, 67, 227, 90]])


def test_datasets_page_commands(run_page, tmp_path):
    Path("NWPU-VHR-10/test.txt").rename("test.txt")
    write_miniature("dior", tmp_path / "miniature", per_class=1).rename("DIOR")
    write_miniature("coco", tmp_path, per_class=1).joinpath("cocosplit").rename("cocosplit")
    splits = [read_splits(result.path) for result in run_page("docs/datasets.md")]
    sizes = [[len(dataset.filter_subset(name).images) for name in ("train", "test")] for dataset in splits]
    assert sizes == [[20, 20], [4, 2], [10, 5]]


def test_datasets_page_lists_the_presets():
    page = (ROOT / "docs/datasets.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| ([^|]+) \|[^|]+\|[^|]+\| `(\w+)`(, by tile)? \|$", page, re.M)
    assert [name for name, *_ in rows] == list(load_presets())
    for (name, novel, protocol, by_tile), preset in zip(rows, load_presets().values(), strict=True):
        assert (protocol, bool(by_tile)) == (preset.protocol, preset.unit == "tile")
        novel = re.sub(r"those of `([\w-]+)`", lambda match: ", ".join(load_presets()[match[1]].novel), novel)
        assert name == "coco" or set(novel.split(", ")) == set(preset.novel)


def test_pipelines_page_examples(run_page, capsys):
    Path("my.toml").write_text(*read_code_blocks("docs/pipelines.md", "toml"), encoding="utf-8")
    plan, builtin, custom = run_page("docs/pipelines.md")
    assert "base-train" in plan.stdout
    table = (custom.path / "table.md").read_text(encoding="utf-8")
    assert "TFA" in table and "ST-FSOD" not in table
    for name in ("report.html", "table.tex", "table.csv", "runs.json"):
        assert (custom.path / name).is_file()

    (example,) = read_code_blocks("docs/pipelines.md", "python")
    exec(example.replace('["paths.', f'[*{SINGLE_RUN_ARGS[1::2]}, "paths.'))
    assert capsys.readouterr().out == (builtin.path / "table.md").read_text(encoding="utf-8") + "\n"


def test_github_workflow_reuses_every_stage_on_rerun(run_page):
    Path("NWPU-VHR-10").rename("data")
    *_, evaluation, _, _ = run_page("docs/evaluate.md", "yaml")
    assert (evaluation.path / "report.html").is_file()
    again = run_page("docs/evaluate.md", "yaml")
    assert len(again) == 7 and not any("Wrote" in result.stderr for result in again)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_install_page_commands(run_page, tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", "bash"))
    for name, value in {"SCENE_COUNT": 12, "SCENE_PX": 384, "SHOT_COUNT": 1, "_STEPS": 2000}.items():
        monkeypatch.setattr(f"fsodkit.stages.demo.{name}", value)
    shutil.copy(tiny_weights, "convnext_pico.d1_in1k.safetensors")
    version, demo, _, script = run_page("docs/install.md")
    assert version.stdout == f"fsodkit {__version__}\n"
    assert (demo.path / "report.html").is_file() and Path("fsodkit-demo/found.gpkg").is_file()
    assert "_FSODKIT_COMPLETE=complete_bash" in script.stdout
    subprocess.run(["bash", "-c", "source ~/.bashrc && complete -p fsodkit"], check=True)


def test_python_examples(run_page, capsys):
    notebook, stages = read_code_blocks("docs/python.md", "python")
    names = {}
    exec(stages, names)
    assert 0 <= float(capsys.readouterr().out) <= 1
    shutil.copytree(names["model"], "path/to/model")
    expected_boxes = load_detections(names["artifact"], min_score=0.3).boxes
    for example in (notebook, *read_code_blocks("README.md", "python")):
        exec(example, names)
        assert np.array_equal(names["detections"].boxes, expected_boxes)
    assert pyogrio.read_info("found.gpkg")["crs"] == "EPSG:32631"

    write_synthetic_dataset("large", scenes=1, size=800, seed=1)
    shutil.copy("large/images/scene_000.tif", "scene.tif")
    names = {}
    exec(*read_code_blocks("docs/scenes.md", "python"), names)
    assert names["rgb"].shape == (400, 400, 3)
    assert np.diff(names["corners_crs"], axis=0).tolist() == [[400, -400]]
