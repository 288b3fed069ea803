import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import Affine

from fsodkit.artifacts.store import Workspace
from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_layout
from fsodkit.formats.readers.aoi import read_complete_areas
from fsodkit.review.editing import Editor
from fsodkit.review.edits_file import ConflictError
from fsodkit.review.features import Feature, Role
from fsodkit.review.server import open_session
from fsodkit.review.session import StageOptions
from tests.label_files import UTM, geotiff, layer, rows, write, write_image
from tests.review.harbour import list_boxes, open_review

BOX = (20, 30, 30, 50)
MAP_BOX = (500_000, -10, 500_005, 0)


def add(editor, role, box, label="boat", image_index=0):
    return editor.edit(image_index, [Feature.from_box(role, image_index, box, label)], [])


def read_examples(path, images):
    layout = discover_layout(images, path, layer_role="examples")
    return sorted(rows(read_layout(layout, None, "unknown")))


@pytest.fixture
def session(tmp_path):
    geotiff(tmp_path / "scene.tif")
    return open_review(tmp_path)


def test_gdal_reads_edits_in_map_coordinates(session):
    name = """'); DROP TABLE examples; -- <b>é</b>"""
    add(Editor(session), Role.EXAMPLES, BOX, name)
    add(Editor(session), Role.REJECTS, (20, 30, 20, 30), "")
    meta, _, wkb, (labels, images) = pyogrio.raw.read(session.edits.path, "examples")
    assert (meta["crs"], shapely.from_wkb(wkb[0]).bounds) == (UTM, MAP_BOX)
    assert (labels.tolist(), images.tolist()) == ([name], ["scene.tif"])
    assert shapely.from_wkb(pyogrio.raw.read(session.edits.path, "rejects")[2][0]).wkt == "POINT (500000 0)"


@pytest.mark.parametrize(
    "names",
    [
        ("a.png", "b.png"),
        ("x/a.png", "y/a.png"),
        ("utm.tif", "b.png"),
        ("b.png", "rotated.tif"),
        ("utm.tif", "degrees.tif"),
    ],
)
def test_commands_read_each_edit_on_its_own_scene(tmp_path, names):
    writers = {
        "utm.tif": geotiff,
        "rotated.tif": lambda path: geotiff(path, Affine(0.3, 0.4, 499_985, 0.4, -0.3, -5)),
        "degrees.tif": lambda path: geotiff(path, Affine(1e-5, 0, 16, 0, -1e-5, 1), "EPSG:4326"),
    }
    paths = [str(writers.get(name, write_image)(tmp_path / name)) for name in names]
    session = open_review(tmp_path, *names)
    add(Editor(session), Role.EXAMPLES, BOX, "first")
    add(Editor(session), Role.EXAMPLES, (1, 2, 13, 14), "second", image_index=1)
    add(Editor(session), Role.COMPLETE, (0, 0, 40, 50), "", image_index=1)
    ids = [image.id for image in session.images]
    expected = [(ids[0], "first", list(BOX)), (ids[1], "second", [1, 2, 13, 14])]
    assert read_examples(session.edits.path, paths) == sorted(expected)
    areas = read_complete_areas(session.edits.path, dict.fromkeys(paths, np.empty((0, 2))))
    assert [areas[path].area for path in paths] == pytest.approx([0, 2000], abs=0.1)


def test_area_of_an_image_that_is_left_out_applies_to_no_other(tmp_path):
    paths = [str(write_image(tmp_path / name)) for name in ("a.png", "b.png")]
    session = open_review(tmp_path, *paths)
    add(Editor(session), Role.COMPLETE, BOX, "", image_index=1)
    assert read_complete_areas(session.edits.path, {paths[0]: np.empty((0, 2))})[paths[0]].is_empty


def test_undo_and_redo_keep_feature_ids(session):
    editor = Editor(session)
    added = add(editor, Role.EXAMPLES, BOX)
    moved = editor.edit(0, [Feature.from_box(Role.EXAMPLES, 0, (1, 1, 9, 9), "boat")], [(Role.EXAMPLES, 1)])
    editor.revert(moved)
    assert list_boxes(session, Role.EXAMPLES) == [BOX]
    redo = editor.revert(added)
    assert list_boxes(session, Role.EXAMPLES) == []
    editor.revert(redo)
    assert list_boxes(session, Role.EXAMPLES) == [BOX]


def test_conflicting_edit_of_a_second_server_changes_nothing(session, tmp_path):
    add(Editor(session), Role.EXAMPLES, BOX)
    other = open_review(tmp_path)
    Editor(session).edit(0, [], [(Role.EXAMPLES, 1)])
    add(Editor(session), Role.EXAMPLES, (2, 2, 8, 8))
    with pytest.raises(ConflictError):
        Editor(other).edit(
            0, [Feature.from_box(Role.EXAMPLES, 0, (1, 1, 9, 9), "boat")], [(Role.EXAMPLES, 1)]
        )
    other.refresh()
    with pytest.raises(ConflictError, match="already marked"):
        add(Editor(other), Role.REJECTS, (2, 2, 8, 8))
    assert (list_boxes(other, Role.EXAMPLES), list_boxes(other, Role.REJECTS)) == ([(2, 2, 8, 8)], [])


def test_edits_coexist_with_a_gis(session):
    path = session.edits.path
    fields = [np.array(["ship"], object), np.array([None], object)]
    wkb = shapely.to_wkb([shapely.box(*MAP_BOX)])
    # This rewrites the layer with a spatial index, whose triggers call functions that only GDAL defines.
    pyogrio.raw.write(
        path, wkb, fields, ["label", "image"], layer="examples", crs=UTM, geometry_type="Unknown"
    )
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    session.refresh()
    assert session.list_classes() == ["ship"]
    add(Editor(session), Role.EXAMPLES, (60, 10, 70, 20))
    assert list_boxes(session, Role.EXAMPLES) == [BOX, (60, 10, 70, 20)]
    assert pyogrio.raw.read(path, "examples", bbox=(500_019, 4, 500_026, 11))[3][0].tolist() == ["boat"]


def test_snapshot_depends_only_on_its_layers(session):
    add(Editor(session), Role.EXAMPLES, BOX)
    first = session.write_snapshot(Role.EXAMPLES)
    add(Editor(session), Role.REJECTS, (60, 10, 70, 20))
    session.edits.save_state(min_score=0.2)
    assert session.write_snapshot(Role.EXAMPLES) == first
    add(Editor(session), Role.EXAMPLES, (1, 1, 9, 9))
    assert session.write_snapshot(Role.EXAMPLES) != first
    assert len(pyogrio.raw.read(first, "examples")[2]) == 1


def test_label_file_is_imported_once_and_never_modified(session, tmp_path):
    labels = layer(tmp_path / "boxes.gpkg", [shapely.box(*MAP_BOX)], label=["boat"])
    content = labels.read_bytes()
    session = open_review(tmp_path, examples=labels)
    assert list_boxes(session, Role.EXAMPLES) == [BOX]
    Editor(session).edit(0, [], [(Role.EXAMPLES, 1)])
    assert list_boxes(open_review(tmp_path, examples=labels), Role.EXAMPLES) == []
    with pytest.raises(InputError, match="not an edits file"):
        open_review(tmp_path, edits=labels)
    assert labels.read_bytes() == content


def test_edits_path_follows_examples_or_the_scene(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = StageOptions(["scene.tif"], Workspace.open("workspace"))
    labels = write(tmp_path / "boxes.csv", "xmin,ymin,xmax,ymax\n1,1,9,9\n")
    examples = (None, labels, tmp_path / "new.gpkg", session.edits.path)
    names = [open_session(options, examples=path).edits.path.name for path in examples]
    assert names == ["scene-edits.gpkg", "scene-edits.gpkg", "new.gpkg", "edits.gpkg"]


def test_edits_of_another_date_are_refused(session, tmp_path):
    add(Editor(session), Role.EXAMPLES, BOX)
    geotiff(tmp_path / "february.tif")
    with pytest.raises(InputError, match=r"holds the edits of scene\.tif"):
        open_review(tmp_path, "february.tif")


def test_scene_of_the_same_name_is_recognized_by_its_pixels(session, tmp_path):
    add(Editor(session), Role.EXAMPLES, BOX)
    (tmp_path / "moved").mkdir()
    path = geotiff(tmp_path / "moved" / "scene.tif")
    with rasterio.open(path, "r+") as raster:
        raster.build_overviews([2])
    assert list_boxes(open_review(tmp_path, path), Role.EXAMPLES) == [BOX]
    with rasterio.open(path, "r+") as raster:
        raster.write(np.full((1, 80, 100), 7, np.uint8))
    with pytest.raises(InputError, match=r"another scene named scene\.tif"):
        open_review(tmp_path, path)


def test_renaming_a_class_covers_every_spelling(session):
    editor = Editor(session)
    add(editor, Role.EXAMPLES, BOX, "bot")
    add(editor, Role.EXAMPLES, (1, 1, 9, 9), "Bot")
    editor.rename_class("bot", "boat")
    session.refresh(force=True)
    assert [feature.label for feature in session.edits.list_features()] == ["boat", "boat"]
    assert session.list_classes() == ["boat"]


@pytest.mark.parametrize("box", [(1, 1, 1, 9), (100, 1, 120, 9), (-9, -9, 0, 0)])
def test_box_without_area_on_the_scene_is_refused(session, box):
    with pytest.raises(InputError, match="Invalid box"):
        add(Editor(session), Role.EXAMPLES, box)
