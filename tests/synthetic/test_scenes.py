import json

import pytest

from fsodkit.scenes.reader import Scene
from fsodkit.synthetic.scenes import write_synthetic_dataset


def test_synthetic_scenes_are_seeded_placed_and_labelled(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_synthetic_dataset(tmp_path / name, scenes=2, size=512, seed=seed)
    for file in ("labels.json", "images/scene_001.tif"):
        a, b, c = ((tmp_path / name / file).read_bytes() for name in "abc")
        assert a == b != c
    coco = json.loads((tmp_path / "a/labels.json").read_text())
    assert [category["name"] for category in coco["categories"]] == [
        "tank",
        "ship",
        "building",
        "plane",
        "court",
    ]
    assert 16 <= len(coco["annotations"]) <= 24
    with Scene(tmp_path / "a/images/scene_000.tif") as scene:
        assert scene.georeference.resolution_m == pytest.approx(0.5, rel=1e-3)
    for x, y, width, height in (row["bbox"] for row in coco["annotations"]):
        assert 0 <= x < x + width <= 512 and 0 <= y < y + height <= 512
        assert 24 <= max(width, height) <= 75
