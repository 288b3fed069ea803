"""Starts `fsodkit review` and drives its page in Chromium, for the benchmark and for the tests."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, Page, expect, sync_playwright

from fsodkit.artifacts.schemas.detections import DETECTIONS_FILE, write_detections
from fsodkit.artifacts.store import Artifact, Workspace
from fsodkit.settings.base import Settings
from fsodkit.structures.dataset import Dataset

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_CONVERT_TO_SCREEN = """async ([x, y]) => {
  const { box, scale } = (await import("./viewer.js")).getView();
  const { left, top } = document.getElementById("map").getBoundingClientRect();
  return [left + (x - box[0]) * scale, top + (y - box[1]) * scale];
}"""


@dataclass(frozen=True)
class Server:
    url: str
    edits: Path
    process: subprocess.Popen[str]


@contextmanager
def start_server(directory: Path, *args: object) -> Iterator[Server]:
    """Run `fsodkit review` with `args` in `directory`, with the workspace `directory/workspace`."""
    command = [sys.executable, "-m", "fsodkit", "review", *map(str, args)]
    command += ["-w", "workspace", "--no-browser", "--json", "--quiet"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = json.loads(process.stdout.readline())
            yield Server(output["url"], Path(output["edits"]), process)
        finally:
            process.terminate()


@contextmanager
def launch_browser() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def store_detections(workspace: Path, detections: Dataset, min_score: float = 0.5) -> Artifact:
    """Return `detections` as an artifact in `workspace`, as if `predict` had written it."""

    def build(staging):
        write_detections(staging.path / DETECTIONS_FILE, detections)
        return {"min_score": min_score}

    return Workspace.open(workspace).produce(
        "detections", stage="predict", revision=1, settings=Settings(), build=build, force=True
    )


class ReviewPage:
    """A tab with the page at `url`. Positions are in scene pixels. `errors` collects the console's errors."""

    def __init__(self, page: Page, url: str) -> None:
        self.page = page
        self.errors: list[str] = []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.goto(url)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        expect(self.page.locator("body")).to_have_attribute("data-pending", "0", timeout=60_000)

    def click(self, point: Sequence[float], button: str = "left") -> None:
        self.page.mouse.click(*self._convert_to_screen(point), button=button)
        self.wait_until_idle()

    def drag(self, box: Sequence[float]) -> None:
        """Drag from the first two coordinates of `box` to the last two."""
        self.page.mouse.move(*self._convert_to_screen(box[:2]))
        self.page.mouse.down()
        self.page.mouse.move(*self._convert_to_screen(box[2:]), steps=2)
        self.page.mouse.up()
        self.wait_until_idle()

    def press(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def click_button(self, name: str) -> None:
        self.page.get_by_role("button", name=name).first.click()
        self.wait_until_idle()

    def show_box(self, box: Sequence[float]) -> None:
        self.page.evaluate("async (box) => (await import('./viewer.js')).showBox(box)", list(box))

    def _convert_to_screen(self, point: Sequence[float]) -> list[float]:
        return self.page.evaluate(_CONVERT_TO_SCREEN, [float(value) for value in point])
