"""The report of `evaluate`, on synthetic scenes with known true positives and errors."""

import base64
import csv
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rasterio.transform import Affine

from fsodkit.report.charts import build_precision_path
from fsodkit.report.crops import CROP_SIZE_PX, build_crop, select_round_robin
from tests.pages import Page, read_page
from tests.stub_detector import NORTH_UP, StubDetector, make_model, use_detector, write_scene

SHIP = '=ship, "big"'
TANK = "<img src=x onerror=alert(1)> {{7*7}} &amp; 油罐"
SCENE = "b&amp;'{0}.tif"
# A detected ship, a tank below the threshold, and a false-positive tank. A second ship is only labelled.
SCENE_OBJECTS = [(10, 10, 40, 30, 0, 90), (90, 50, 130, 90, 1, 30), (150, 10, 170, 30, 1, 60)]
LABELS = [(SCENE, SHIP, 10, 10, 40, 30), (SCENE, SHIP, 10, 60, 40, 80), (SCENE, TANK, 90, 50, 130, 90)]


def write_labels(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "label", "xmin", "ymin", "xmax", "ymax"), *rows])
    return path


def write_training_files(directory):
    """Write the losses of two steps, and one shot: a white tank beside a ship."""
    (directory / "losses.csv").write_text("step,box_loss\n1,4\n2,1\n")
    (directory / "shots").mkdir()
    shot = Image.new("RGB", (120, 90))
    shot.paste("white", (60, 30, 100, 60))
    shot.save(directory / "shots" / "0.png")
    boxes = {
        "id": [1, 2],
        "label": [0, 1],
        "crowd": [False, False],
        "box_px": [(0, 0, 9, 9), (60, 30, 100, 60)],
    }
    (directory / "shots" / "shots.json").write_text(json.dumps([{"id": 2, "boxes": boxes}]))


@pytest.fixture
def model(cli, monkeypatch):
    write_scene("a.tif", (200, 100), [], Affine.translation(5000, 0) @ NORTH_UP)
    write_scene(SCENE, (200, 100), SCENE_OBJECTS)
    write_labels("labels.csv", [("a.tif", SHIP, 0, 0, 9, 9), ("a.tif", TANK, 20, 0, 29, 9), *LABELS])
    Path("test.txt").write_text(SCENE)
    options = ("--labels", "labels.csv", "--novel", TANK, "--test-list", "test.txt")
    use_detector(monkeypatch, StubDetector())
    splits = cli("prepare-splits", "a.tif", SCENE, *options).path
    return make_model(splits, write_training_files, classes=(SHIP, TANK), novel=(TANK,))


def read_galleries(evaluation):
    return json.loads((evaluation / "galleries.json").read_text())


def measure_object_box(crop):
    """Return the bounds of the crop's bright red channel, as x, y, width and height in percent."""
    red = Image.open(io.BytesIO(base64.b64decode(crop["jpeg"]))).getchannel("R")
    x0, y0, x1, y1 = red.point(lambda value: value > 127).getbbox()
    return pytest.approx([100 * px / CROP_SIZE_PX for px in (x0, y0, x1 - x0, y1 - y0)], abs=2)


def test_a_models_report_has_its_scores_errors_losses_and_lineage(cli, model):
    result = cli("evaluate", "--protocol", "voc12")
    assert f"Report: {result.path / 'report.html'}" in result.stderr
    page = read_page(result.path / "report.html")
    scores, errors = (row for row in page.rows if row[0] == SHIP)
    assert scores == [SHIP, "2", "50.0", "", "50.0", "50.0", "100.0", "50.0", "66.7", "50.0"]
    assert errors[2:] == ["50.0", "1", *["0.0", "0"] * 4]
    assert [row for row in page.rows if row[0] == f"{TANK} novel"][1][-2:] == ["50.0", "1"]
    assert {"M0 100H50V0H100", "M50.0 100.0h0", "M0 50H100", "M0 100 100 25"} <= {
        *page.get_attributes("path", "d")
    }
    assert "detections:v1 (predict) ├── model: model:v1 (base-train) │ └── data: splits:v1" in page.text
    assert "script" not in dict(page.elements) and not any("href" in attrs for _, attrs in page.elements)
    assert {source[:16] for source in page.get_attributes("img", "src")} == {"data:image/jpeg;"}


def test_gallery_boxes_align_with_crop_pixels(cli, model):
    crops = {key: gallery["chips"] for key, gallery in read_galleries(cli("evaluate").path).items()}
    assert {key: [(crop["name"], crop["note"]) for crop in entries] for key, entries in crops.items()} == {
        "hits": [(SHIP, "score 0.90")],
        "misses": [(TANK, "scored only 0.30"), (SHIP, "no detection")],
        "false_alarms": [(TANK, "0.60, background")],
        "novel_shots": [(TANK, "")],
        "base_shots": [],
    }
    assert crops["hits"][0]["place"] == f"{SCENE} at 25, 20"
    for key, role in (
        ("hits", "found"),
        ("misses", "truth"),
        ("false_alarms", "found"),
        ("novel_shots", "truth"),
    ):
        assert crops[key][0]["boxes"][role] == measure_object_box(crops[key][0])


def test_special_characters_round_trip_and_galleries_require_images(cli, model):
    cli("predict", SCENE, "-o", "detections.csv", "--min-score", 0)
    assert ",\"'=ship" in Path("detections.csv").read_text(encoding="utf-8")
    files = ("evaluate", "--detections", "detections.csv", "--truth", write_labels("truth.csv", LABELS))
    without_images = read_page(cli(*files).path / "report.html")
    with_images = read_page(cli(*files, "--images", SCENE).path / "report.html")
    assert without_images.rows == with_images.rows
    assert {row[0]: row[2] for row in without_images.rows[2:4]} == {SHIP: "50.5", TANK: "50.0"}
    assert ("--images" in without_images.text, without_images.get_attributes("img", "alt")) == (True, [])
    assert sorted(with_images.get_attributes("img", "alt")) == [TANK, TANK, SHIP, SHIP]


def test_gallery_size_is_bounded_with_80_classes_and_no_detections(cli):
    write_scene("a.tif", (900, 20), [])
    write_labels("truth.csv", [("a.tif", f"c{i // 2}", 5 * i, 0, 5 * i + 4, 4) for i in range(160)])
    files = ("--detections", write_labels("detections.csv", []), "--truth", "truth.csv", "--images", "a.tif")
    page = read_page(cli("evaluate", *files).path / "report.html")
    assert "True positives none False negatives 18 of 160" in page.text
    assert len(set(page.get_attributes("img", "alt"))) == 18
    assert page.get_attributes("path", "d").count("M0 0H100") == 80


def test_unreadable_scene_omits_only_its_crops(cli):
    noise = np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)
    Image.fromarray(noise).save("a.png")
    os.truncate("a.png", 999)
    write_labels("truth.csv", [("a.png", "ship", 50, 50, 90, 90)])
    result = cli("evaluate", "--detections", "truth.csv", "--truth", "truth.csv", "--images", "a.png")
    assert read_galleries(result.path)["hits"] == {"total": 1, "chips": []}
    assert "The report omits the crops of an unreadable image" in result.stderr


def test_crop_reads_only_its_window_within_the_scene():
    requested_windows = []

    def read_window(window, size):
        requested_windows.append(window)
        return np.zeros((size[1], size[0], 3), np.uint8)

    for size in ((30_000, 30_000), (1020, 30)):
        build_crop(read_window, size, {"truth": np.array([1000.0, 10, 1020, 30])}, "", "", "")
    assert requested_windows == [(986, 0, 1034, 48), (972, 0, 1020, 30)]


def test_round_robin_puts_priority_classes_first():
    indices = select_round_robin(np.array([0, 0, 0, 1, 2, 1]), np.array([False, False, True]), 5)
    assert indices.tolist() == [4, 0, 3, 1, 5]


def test_precision_path_is_a_step_function():
    assert build_precision_path([1] * 26 + [0.6] * 50 + [0] * 25) == "M0 100H25V60H75V0H100"


# Loads the report in a 420 px iframe and records the rendered layout as JSON.
LAYOUT_PROBE = """<meta charset="utf-8"><pre></pre><iframe src="report.html" width="420" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  document.querySelector('pre').textContent = JSON.stringify({
    imageWidths: all('img').map(image => image.naturalWidth),
    names: all('.scores bdi').map(name => name.innerText),
    curves: all('.curves .area').map(area => [area.getBBox().width, area.getBBox().height]),
    bars: all('.scores i').map(bar => bar.offsetWidth / bar.parentNode.offsetWidth),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })"></iframe>"""
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
def test_report_renders_standalone_in_a_browser(cli, model, tmp_path):
    shutil.copy(cli("evaluate", "--protocol", "voc12").path / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(LAYOUT_PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        CHROMIUM,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert process.returncode == 0, process.stderr
    assert json.loads(Page(process.stdout).text) == {
        "imageWidths": [CROP_SIZE_PX] * 5,
        "names": [TANK, SHIP],
        "curves": [[100, 50], [100, 100]],
        "bars": pytest.approx([0.5] * 5, abs=0.02),
        "overflow": 0,
    }
