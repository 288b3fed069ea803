"""Steps 4 and 5 without the page."""

import csv
import itertools
from dataclasses import replace

import pytest
import shapely

from benchmarks.review_driver import store_detections
from fsodkit.errors import InputError
from fsodkit.inference.shapes import ShapeFitter
from fsodkit.review import sampling
from fsodkit.review.editing import Editor
from fsodkit.review.edits_file import ConflictError
from fsodkit.review.exporting import PendingExport
from fsodkit.review.features import Change, Feature, Role
from fsodkit.review.plots_layer import ScenePlot
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances, Origin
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
from tests.stages.test_find import write_layer
from tests.stages.test_geometry import StubSegmenter


@pytest.fixture
def session(tmp_path, monkeypatch):
    seeds = itertools.count()
    monkeypatch.setattr("secrets.randbelow", lambda _: next(seeds))
    return open_review(tmp_path, detections=write_harbour(tmp_path))


def is_in_plots(box, plots: list[ScenePlot]):
    return any(shapely.intersects_xy(shapely.box(*plot.box), *get_centre(box)) for plot in plots)


def check_all_plots(session):
    """Draw every plot, correct the three errors, and confirm the plots."""
    sampling.draw_plots(session, 100)
    (wrong,) = (feature for feature in session.edits.list_features() if feature.box == FALSE_POSITIVE)
    Editor(session).edit(0, [Feature.from_box(Role.TRUTH, 0, FAINT, "boat")], [wrong.key])
    session.apply(
        Change([Feature.from_box(Role.TRUTH, 0, get_centre(MISSED) * 2)])
    )  # unlabelled, as from a GIS
    for number in range(1, len(session.plots) + 1):
        sampling.set_plot_checked(session, number, True)


def export_results(session, suffix, geometry="box"):
    export = PendingExport.from_session(session, suffix, geometry)
    return export.write_files(export.shape_stage() if export.shape_stage else export.objects)


def read_objects(path):
    with path.open(encoding="utf-8-sig") as file:
        columns = ("xmin_px", "ymin_px", "xmax_px", "ymax_px")
        return sorted(
            (tuple(float(row[name]) for name in columns), row["source"]) for row in csv.DictReader(file)
        )


def test_extending_a_sample_keeps_its_marks_and_corrections(session):
    sampling.draw_plots(session, 2)
    first_plots = [plot.box for plot in session.plots]
    removed = next(feature for feature in session.edits.list_features() if feature.role == Role.TRUTH)
    Editor(session).edit(0, [], [removed.key])
    outside = next(box for box in BOXES if not is_in_plots(box, session.plots))
    with pytest.raises(InputError, match="outside the plots"):
        Editor(session).edit(0, [Feature.from_box(Role.TRUTH, 0, outside, "boat")], [])
    with pytest.raises(ConflictError, match="in order"):
        sampling.set_plot_checked(session, 2, True)
    sampling.set_plot_checked(session, 1, True)
    sampling.draw_plots(session, 4)
    assert [plot.box for plot in session.plots[:2]] == first_plots
    assert [plot.record.checked for plot in session.plots] == [True, False, False, False]
    shown = {*BOXES, FALSE_POSITIVE} - {MISSED, FAINT, removed.box}
    assert list_boxes(session, Role.TRUTH) == sorted(box for box in shown if is_in_plots(box, session.plots))


def test_plots_are_kept_out_of_training_until_the_sample_is_closed(session):
    check_all_plots(session)
    with pytest.raises(ConflictError, match="lies in a sample plot"):
        Editor(session).edit(0, [Feature.from_box(Role.EXAMPLES, 0, MISSED, "boat")], [])
    assert (len(session.propose_area(session.list_pending()[:0])), list_boxes(session, Role.EXAMPLES)) == (
        0,
        [],
    )
    truth = list_boxes(session, Role.TRUTH)
    plot_boxes = sorted(plot.box for plot in session.plots)
    sampling.close_sample(session)
    assert (list_boxes(session, Role.EXAMPLES), list_boxes(session, Role.COMPLETE)) == (truth, plot_boxes)
    assert (session.plots, list_boxes(session, Role.TRUTH), len(session.list_pending())) == ([], [], 0)
    assert {feature.label for feature in session.edits.list_features() if feature.role == Role.EXAMPLES} == {
        "boat"
    }


def test_count_command_reads_the_edits_file(session, cli):
    check_all_plots(session)
    args = "--plots", "edits.gpkg", "--truth", "edits.gpkg", "-w", "workspace", "--json"
    counts = cli("count", session.round.artifact.id, *args).json["counts"]["boat"]
    assert [counts[key] for key in ("detected", "estimate", "low", "high")] == [99, 100, 100, 100]
    assert sampling.prepare_count(session)().manifest.summary["counts"]["boat"] == counts


def test_unchecked_plots_give_the_count_command_no_estimate(session, cli):
    sampling.draw_plots(session, 4)
    args = "--plots", "edits.gpkg", "--truth", "edits.gpkg", "-w", "workspace", "--json"
    assert cli("count", session.round.artifact.id, *args).json["counts"]["boat"]["estimate"] is None


def test_export_applies_the_verdicts_of_checked_plots(session):
    check_all_plots(session)
    assert read_objects(export_results(session, ".csv")[0]) == [(box, "example") for box in sorted(BOXES)]


def test_export_keeps_verdicts_at_any_threshold_and_spares_an_edited_file(session):
    added = [Feature.from_box(Role.REJECTS, 0, BOXES[0]), Feature.from_box(Role.EXAMPLES, 0, FAINT, "Boat")]
    Editor(session).edit(0, added, [])
    session.edits.save_state(min_score=0.7)
    objects, counts, _ = export_results(session, ".csv")
    expected = [(box, "example" if box == FAINT else "model") for box in sorted(BOXES[1:]) if box != MISSED]
    assert read_objects(objects) == expected

    counts.write_text("my notes")
    session.edits.save_state(min_score=0.1)
    with pytest.raises(InputError, match="was edited"):
        export_results(session, ".csv")
    assert (counts.read_text(), read_objects(objects)) == ("my notes", expected)


def test_class_order_does_not_depend_on_the_edits(session, tmp_path):
    detections = Dataset(session.images, ("boat", "buoy", "raft"), Instances.from_boxes())
    session.set_detections(store_detections(tmp_path / "workspace", detections))
    Editor(session).edit(0, [Feature.from_box(Role.EXAMPLES, 0, MISSED, "raft")], [])
    assert session.list_classes() == ["boat", "buoy", "raft"]


def test_examples_of_an_outside_find_are_imported_once_and_can_be_deleted(session, tmp_path):
    Editor(session).edit(0, [Feature.from_box(Role.EXAMPLES, 0, BOXES[0], "boat")], [])
    instances = Instances.from_boxes(BOXES[:3], origin=[Origin.EXAMPLE, Origin.EXAMPLE, Origin.DETECTION])
    artifact = store_detections(tmp_path / "workspace", Dataset(session.images, ("boat",), instances))
    session = open_review(tmp_path, detections=artifact)
    assert list_boxes(session, Role.EXAMPLES) == BOXES[:2]
    Editor(session).edit(0, [], [(Role.EXAMPLES, 2)])
    objects = export_results(open_review(tmp_path, detections=artifact), ".csv")[0]
    assert read_objects(objects) == [(BOXES[0], "example"), (BOXES[2], "model")]


def test_new_detections_report_what_changed_and_keep_the_verdicts(session, tmp_path):
    Editor(session).edit(0, [Feature.from_box(Role.REJECTS, 0, BOXES[0])], [])
    retrained = Dataset(session.images, ("boat",), Instances.from_boxes(BOXES, scores=0.9))
    session.set_detections(store_detections(tmp_path / "workspace", retrained))
    added, dropped = ([tuple(box) for box in part.boxes] for part in session.changes)
    assert (added, dropped) == ([MISSED, FAINT], [FALSE_POSITIVE])
    assert len(session.list_pending()) == 99


def test_export_segments_boxes_and_keeps_imported_outlines_and_points(session, tmp_path, monkeypatch):
    monkeypatch.setattr(ShapeFitter, "segmenter", StubSegmenter())
    session.edits.save_state(min_score=1)
    shapes = [
        shapely.Polygon([(20, 20), (40, 20), (20, 40)]),
        shapely.Point(get_centre(BOXES[1])),
        shapely.box(*BOXES[2]),
    ]
    Editor(session).import_examples(write_layer(tmp_path / "marks.gpkg", shapes, ["boat"] * 3))
    with export_results(session, ".csv", "polygon")[0].open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["geometry_source"] for row in rows] == ["example", "segmenter", "segmenter"]
    assert [shapely.from_wkt(row["wkt_px"]).area for row in rows] == pytest.approx([200, 400, 400], rel=0.1)


def test_count_stays_inside_the_aoi_of_the_review(session, tmp_path):
    aoi = write_layer(tmp_path / "aoi.gpkg", [shapely.box(0, 250, 512, 512)])
    session.options = replace(session.options, aoi=aoi)
    assert sampling.prepare_count(session)().manifest.summary["counts"]["boat"]["detected"] == 50
