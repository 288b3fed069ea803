"""`python -m benchmarks.review_page SCENE DIRECTORY COUNT`: the latency of the review page, as JSON.

It gives the scene COUNT detections, of which 3% are already examples.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.review_driver import (
    LAPTOP_VIEWPORT,
    ReviewPage,
    launch_browser,
    start_server,
    store_detections,
)
from fsodkit.artifacts.store import Workspace
from fsodkit.formats.writers.tables import write_csv
from fsodkit.review.server import open_session
from fsodkit.review.session import StageOptions
from fsodkit.scenes.sources import find_scenes
from fsodkit.structures.boxes import compute_centres
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances

_EXAMPLE_FRACTION = 0.03
_EDIT_COUNT = 20
_TILES_LOADED = """() => new Promise(function check(resolve) {
  const tiles = [...document.querySelectorAll(".leaflet-tile")];
  if (tiles.length && tiles.every((tile) => tile.complete)) {
    requestAnimationFrame(() => resolve(performance.now()));
  } else {
    setTimeout(check, 10, resolve);
  }
})"""
# Measured in the page, from the release of the button to the frame after the server has saved the edit.
_RECORD_LATENCIES = """async () => {
  const { editEvents } = await import("./edits.js");
  let started;
  window.latencies = [];
  addEventListener("pointerup", () => (started = performance.now()), true);
  editEvents.addEventListener("saved", () =>
    requestAnimationFrame(() => setTimeout(() => latencies.push(performance.now() - started))),
  );
}"""


def create_detections(scene: str, count: int) -> Dataset:
    """Return `count` random boxes of 16 to 40 px, all scoring above 0.5."""
    images = find_scenes(scene)
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, (images[0].width - 40, images[0].height - 40), (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(16, 40, (count, 2))]).round(2)
    return Dataset(images, ("object",), Instances.from_boxes(boxes, scores=rng.uniform(0.5, 1, count)))


def measure_page(scene: str, directory: Path, count: int) -> dict[str, float]:
    """Return the seconds to the URL and to the first view, and the milliseconds of an edit."""
    detections = create_detections(scene, count)
    example_count = round(_EXAMPLE_FRACTION * count)
    write_csv(directory / "examples.csv", replace(detections, instances=detections.instances[:example_count]))
    artifact = store_detections(directory / "workspace", detections)
    options = StageOptions([scene], Workspace.open(directory / "workspace"))
    edits = directory / "edits.gpkg"
    open_session(options, examples=directory / "examples.csv", edits=edits, detections=artifact)
    with launch_browser() as browser:
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        started = time.perf_counter()
        with start_server(directory, scene, "--edits", edits) as server:
            startup_s = time.perf_counter() - started
            review = ReviewPage(page, server.url)
            first_view_s = page.evaluate(_TILES_LOADED) / 1000
            page.evaluate(_RECORD_LATENCIES)
            for box in detections.instances.boxes[example_count:][:_EDIT_COUNT]:
                review.show_box(box + np.array([-300, -300, 300, 300]))
                page.evaluate(_TILES_LOADED)
                review.click(compute_centres(box), "right")
                page.wait_for_timeout(100)
            latencies_ms = page.evaluate("latencies")
            page.close()
    if review.errors or len(latencies_ms) != _EDIT_COUNT:
        raise SystemExit(f"{len(latencies_ms)} of {_EDIT_COUNT} edits were saved. Errors: {review.errors}")
    return {
        "startup_s": startup_s,
        "first_view_s": first_view_s,
        "median_edit_ms": float(np.median(latencies_ms)),
        "max_edit_ms": max(latencies_ms),
    }


if __name__ == "__main__":
    print(json.dumps(measure_page(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
