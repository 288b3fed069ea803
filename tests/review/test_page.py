"""The page in Chromium, against `fsodkit review` in a process of its own."""

import re

import numpy as np
import pyogrio
import pytest
from playwright.sync_api import expect

from benchmarks.review_driver import CHROMIUM, LAPTOP_VIEWPORT, ReviewPage, launch_browser, start_server
from fsodkit.review.features import Role
from tests.label_files import write_image
from tests.review.harbour import (
    BOXES,
    FAINT,
    FALSE_POSITIVE,
    MISSED,
    get_centre,
    list_boxes,
    open_review,
    write_harbour,
)
from tests.stages.test_find import QUICK_ARGS

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")

MARKUP = "<img src=x onerror=alert(1)>"
STAGE_TIMEOUT_MS = 180_000
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """Opens tabs, and fails the test if one logs an error or requests anything from another origin."""
    tabs = []
    foreign_urls = []

    def open_tab(server):
        page = context.new_page()
        page.on(
            "request", lambda request: request.url.startswith(server.url) or foreign_urls.append(request.url)
        )
        tabs.append(ReviewPage(page, server.url))
        return tabs[-1]

    with browser.new_context(viewport=LAPTOP_VIEWPORT) as context:
        yield open_tab
    # Refused requests are asserted by their tests, and the last poll can outlive the server.
    errors = [
        error for tab in tabs for error in tab.errors if not re.search("status of 40[09]|net::ERR", error)
    ]
    assert (errors, foreign_urls) == ([], [])


@pytest.fixture
def server(tmp_path):
    with start_server(
        tmp_path, "scene.tif", "--detections", write_harbour(tmp_path).id, "--edits", "edits.gpkg"
    ) as server:
        yield server


def expect_counts(tab, example_count, pending_count):
    expect(tab.page.locator("#classes td + td")).to_have_text([str(example_count), str(pending_count)])


def run_find(tab, button):
    tab.page.get_by_role("button", name=button, exact=True).click()
    expect(tab.page.locator("#job progress").first).to_be_visible()
    expect(tab.page.locator("#cancel-job")).to_be_hidden(timeout=STAGE_TIMEOUT_MS)
    expect(tab.page.locator("#job-error")).to_be_empty()


def test_five_steps_with_the_real_stages(open_tab, tmp_path, tiny_weights):
    write_harbour(tmp_path)
    with start_server(
        tmp_path, "scene.tif", "--edits", "edits.gpkg", "--backbone", tiny_weights, *QUICK_ARGS
    ) as server:
        tab = open_tab(server)
        tab.page.get_by_label("New class").fill(MARKUP)
        tab.press("Enter")
        for box in BOXES[22:25]:
            tab.drag(box)
        session = open_review(tmp_path)
        assert np.array(list_boxes(session, Role.EXAMPLES)) == pytest.approx(np.array(BOXES[22:25]), abs=1)
        expect(tab.page.locator("#classes td").first).to_have_text(f"1{MARKUP}")

        tab.click_button("Find the others")
        run_find(tab, "Run Find")
        session.refresh()
        first_model = session.round.artifact.manifest.summary["model"]

        expect(tab.page.locator(".step.active")).to_contain_text("Correct and retrain")
        tab.page.locator("#threshold").fill("1")
        tab.click(get_centre(BOXES[55]))
        tab.press("r")
        tab.click((305, 305))
        tab.press("c")
        tab.drag((110, 110, 250, 150))
        expect(tab.page.locator("#edit-counts")).to_have_text("4 examples, 1 reject, 1 checked area")
        run_find(tab, "Retrain")
        session.refresh()
        assert session.round.artifact.manifest.summary["model"] != first_model

        tab.page.locator("#threshold").fill("1")
        tab.click_button("Check sample plots")
        tab.click_button("Draw plots")
        tab.press("Enter")
        expect(tab.page.locator(".estimate")).to_have_text(f"4{MARKUP}95% interval 4 to 4, from 1 plot")

        tab.click_button("5 Export")
        tab.page.get_by_label("Geometry of the objects").select_option("point")
        tab.page.locator("#export").click()
        with tab.page.expect_popup() as report:
            tab.page.get_by_role("link", name="report.html").click()
        expect(report.value.locator("body")).to_contain_text(MARKUP)
    metadata, _, _, (labels, *_) = pyogrio.raw.read(tmp_path / "edits-export" / "objects.gpkg")
    assert (metadata["geometry_type"], labels.tolist()) == ("Point", [MARKUP] * 4)


def test_mouse_and_keyboard_corrections(open_tab, server, tmp_path):
    tab = open_tab(server)
    session = open_review(tmp_path)
    expect_counts(tab, 0, 99)
    for threshold, pending_count in (("0.2", 100), ("0.7", 98), ("0.5", 99)):
        tab.page.locator("#threshold").fill(threshold)
        expect_counts(tab, 0, pending_count)
    tab.show_box((0, 0, 200, 200))
    tab.click(get_centre(FALSE_POSITIVE), "right")
    tab.click(get_centre(FAINT))
    tab.click(get_centre(MISSED))
    assert list_boxes(session, Role.REJECTS) == [FALSE_POSITIVE]
    point, adopted = list_boxes(session, Role.EXAMPLES)
    assert (point, adopted) == (pytest.approx(get_centre(MISSED) * 2, abs=0.5), FAINT)

    tab.click(get_centre(BOXES[22]))
    tab.drag((140, 140, 144, 146))
    assert list_boxes(session, Role.EXAMPLES)[2] == pytest.approx((120, 120, 144, 146), abs=0.5)
    expect_counts(tab, 3, 97)
    tab.press("Control+z", "Control+z")
    expect_counts(tab, 1, 98)
    tab.press("Control+Shift+z")
    assert list_boxes(session, Role.EXAMPLES) == [point, FAINT]

    tab.click(get_centre(BOXES[0]))
    tab.press("y", "x")
    assert BOXES[0] in list_boxes(session, Role.EXAMPLES)
    assert list_boxes(session, Role.REJECTS) == [BOXES[10], FALSE_POSITIVE]

    # Off the centre of a box, a click selects it, unless boxes overlap and an object may lie between them.
    tab.press("Escape")
    tab.click((172, 172))
    tab.press("Escape")
    expect_counts(tab, 3, 96)
    tab.drag((205, 205, 185, 185))
    tab.click((172, 172))
    expect_counts(tab, 5, 96)


def test_proposed_area_is_confirmed_with_its_detections(open_tab, server, tmp_path):
    tab = open_tab(server)
    tab.press("n")
    tab.click(get_centre(FALSE_POSITIVE), "right")
    tab.press("Enter")
    session = open_review(tmp_path)
    assert list_boxes(session, Role.COMPLETE) == [(50, 0, 150, 100)]
    assert list_boxes(session, Role.EXAMPLES) == [BOXES[1], BOXES[2]]


def test_checking_plots_narrows_the_interval_to_the_true_count(open_tab, server, tmp_path):
    tab = open_tab(server)
    tab.click_button("Check sample plots")
    tab.click_button("Draw plots")
    plot_count = tab.page.locator("#plots button").count()
    tab.show_box((0, 0, 200, 200))
    tab.click(get_centre(FALSE_POSITIVE), "right")
    tab.click(get_centre(MISSED))
    tab.click(get_centre(FAINT))
    tab.press("Enter", "Enter")
    estimate = tab.page.locator(".estimate")
    expect(estimate).to_contain_text("from 2 plots")
    low, high = map(int, re.search(r"(\d+) to (\d+)", estimate.inner_text()).groups())
    assert low < high
    tab.press(*["Enter"] * (plot_count - 2))
    expect(estimate).to_have_text(f"100boat95% interval 100 to 100, from {plot_count} plots")
    assert list_boxes(open_review(tmp_path), Role.EXAMPLES) == []


def test_two_tabs_keep_both_edits_and_report_a_lost_server(open_tab, server, tmp_path):
    first = open_tab(server)
    second = open_tab(server)
    second.page.route("**/api/status", lambda route: route.abort())
    first.click(get_centre(FALSE_POSITIVE), "right")
    second.click(get_centre(FALSE_POSITIVE))
    second.press("y")
    expect(second.page.locator("#toast")).to_contain_text("already marked")
    second.click(get_centre(BOXES[55]), "right")
    expect_counts(first, 0, 97)
    server.process.kill()
    expect(first.page.locator("#save-status")).to_contain_text("Disconnected")
    first.click(get_centre(BOXES[56]), "right")
    expect(first.page.locator("#toast")).to_contain_text("not saved")
    assert list_boxes(open_review(tmp_path), Role.REJECTS) == [FALSE_POSITIVE, BOXES[55]]


def test_directory_of_images_and_a_failed_find(open_tab, tmp_path):
    for name in ("a.png", "b & <i>.png"):
        write_image(tmp_path / "images" / name)
    with start_server(tmp_path, "images", "--backbone", "absent.safetensors") as server:
        tab = open_tab(server)
        tab.drag((10, 10, 30, 30))
        tab.press("]")
        expect(tab.page.locator("#scene")).to_have_value("b & <i>.png")
        tab.drag((40, 40, 60, 70))
        tab.click_button("Find the others")
        tab.click_button("Run Find")
        expect(tab.page.locator("#job-error")).to_contain_text("absent")
    assert server.edits.name == "images-edits.gpkg"
    edits = open_review(tmp_path, "images", edits=server.edits).edits
    boxes = [
        [round(value) for value in feature.box] for index in (0, 1) for feature in edits.list_features(index)
    ]
    assert boxes == [[10, 10, 30, 30], [40, 40, 60, 70]]
