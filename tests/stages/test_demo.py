"""`demo` through the real command line, with a tiny backbone."""

import json

from PIL import Image

from fsodkit.synthetic.scenes import CLASSES


def test_demo_writes_scores_layer_and_preview(cli, tmp_path, tiny_weights, monkeypatch):
    monkeypatch.setattr("fsodkit.stages.demo.SCENE_COUNT", 8)
    monkeypatch.setattr("fsodkit.stages.demo.SCENE_PX", 512)
    result = cli("demo", "--steps", 2, "--backbone", tiny_weights, "--json")
    assert "synthetic" in result.stderr
    directory = tmp_path / "fsodkit-demo"
    assert json.loads((directory / "scores.json").read_text()) == result.json["metrics"]
    assert set(result.json["metrics"]["classes"]) == set(CLASSES)
    assert Image.open(directory / "found.png").size == (512, 512) and (directory / "found.gpkg").exists()
    assert "holds other files" in cli("demo", ".").stderr
