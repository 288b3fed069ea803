"""What `predict -o` keeps of an existing destination, and what the ledger records."""

import os
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely

from fsodkit.formats.labels import read_labels
from fsodkit.formats.readers.layer_file import read_layer
from fsodkit.formats.writers.output_ledger import find_output_origin
from tests.label_files import layer, rows
from tests.stub_detector import NORTH_UP, UTM, StubDetector, make_model, use_detector, write_scene

WORKSPACE = Path("fsodkit-workspace")
AREA = shapely.box(500_000, 4_999_950, 500_050, 5_000_000)


@pytest.fixture
def run_predict(cli, monkeypatch):
    make_model()
    write_scene("scene.tif", (200, 100), [(10, 20, 50, 40, 0, 90), (120, 20, 150, 40, 0, 30)])
    use_detector(monkeypatch, StubDetector())

    def run(output, *arguments):
        result = cli("predict", "scene.tif", "-o", output, *arguments)
        assert result.exit_code == 0, result.stderr
        return result

    return run


def count_features(path):
    names = [name for name, _ in pyogrio.list_layers(path)]
    return {name: pyogrio.read_info(path, layer=name)["features"] for name in names}


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson"])
@pytest.mark.parametrize("stem", ["detections!", "a;b", "!proj/a", "a?b#c%20", "x.zip!/a"])
def test_uri_syntax_in_a_path_is_literal(run_predict, stem, suffix):
    output = Path(f"out/{stem}.{suffix}")
    run_predict(output, "--min-score", 0)
    run_predict(output)
    assert rows(read_labels(["scene.tif"], output)) == [("scene", "ship", [10, 20, 50, 40])]
    assert {path.stem for path in output.parent.iterdir()} == {output.stem}


def test_an_aoi_and_a_tile_index_can_have_uri_syntax_in_their_paths(run_predict, cli):
    layer(Path("aoi.gpkg"), [AREA], UTM).rename("a!b;c.gpkg")
    run_predict("detections.csv", "--aoi", "a!b;c.gpkg", "--min-score", 0)
    assert len(read_labels((), "detections.csv").dataset.instances) == 1
    tiles = cli("tile", "scene.tif", "-w", "!work;space").path
    assert read_layer(tiles / "index.gpkg").fields["scene"] == ["scene"]


@pytest.mark.parametrize("name", ["project.gpkg", "pro!ject.gpkg"])
def test_a_geopackage_keeps_its_other_layers_styles_and_rasters(run_predict, name):
    options = {"RASTER_TABLE": "basemap", "crs": UTM, "transform": NORTH_UP, "dtype": "uint8"}
    with rasterio.open("project.gpkg", "w", "GPKG", 8, 8, 1, **options) as raster:
        raster.write_band(1, np.full((8, 8), 7, np.uint8))
    layer(Path("project.gpkg"), [AREA] * 3, UTM, "roads")
    with closing(sqlite3.connect("project.gpkg")) as database:
        database.executescript(
            "CREATE TABLE layer_styles (qml TEXT); INSERT INTO layer_styles VALUES ('red')"
        )
    Path("project.gpkg").rename(name)
    run_predict(name, "--overwrite", "--min-score", 0)
    run_predict(name)
    result = Path(name).rename("result.gpkg")
    assert count_features(result) == {"roads": 3, Path(name).stem: 1, "layer_styles": 1}
    with rasterio.open(result) as raster:
        assert raster.read(1)[0, 0] == 7


def test_a_users_layer_with_the_files_name_is_kept(run_predict):
    for table in ("project", "roads"):
        layer(Path("project.gpkg"), [AREA] * 3, UTM, table)
    for _ in range(2):
        run_predict("project.gpkg", "--overwrite")
    assert count_features("project.gpkg") == {"project": 3, "roads": 3, "project_detections": 1}


def test_a_raster_only_geopackage_is_kept(run_predict):
    with rasterio.open("map.gpkg", "w", "GPKG", 8, 8, 1, UTM, NORTH_UP, "uint8") as raster:
        raster.write_band(1, np.full((8, 8), 7, np.uint8))
    run_predict("map.gpkg", "--overwrite")
    assert count_features("map.gpkg") == {"map_detections": 1}
    with rasterio.open("map.gpkg") as raster:
        assert raster.read(1)[0, 0] == 7


def test_a_file_that_is_not_a_geopackage_is_overwritten(run_predict):
    Path("detections.gpkg").write_text("not a database" * 100)
    run_predict("detections.gpkg", "--overwrite")
    assert count_features("detections.gpkg") == {"detections": 1}


@pytest.mark.skipif(os.name == "nt", reason="POSIX links and modes")
@pytest.mark.parametrize("suffix", ["csv", "gpkg", "shp"])
def test_a_symbolic_link_and_its_targets_mode_are_kept(run_predict, suffix):
    target = Path(f"private/target.{suffix}")
    link = Path(f"link.{suffix}")
    run_predict(target, "--min-score", 0)
    target.chmod(0o600)
    link.symlink_to(target)
    run_predict(link)
    assert link.readlink() == target
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert [len(read_labels(["scene.tif"], path).dataset.instances) for path in (link, target)] == [1, 1]


def test_a_leftover_write_ahead_log_is_read_and_never_modified(run_predict):
    layer(Path("open.gpkg"), [AREA] * 3, UTM, "roads")
    with closing(sqlite3.connect("open.gpkg")) as database:
        database.executescript("PRAGMA journal_mode=WAL; DELETE FROM roads WHERE fid = 1")
        files = [Path(f"open.gpkg{suffix}").copy(f"crashed.gpkg{suffix}") for suffix in ("", "-wal")]
    contents = [file.read_bytes() for file in files]
    assert len(read_labels(["scene.tif"], files[0]).dataset.instances) == 2
    run_predict("detections.csv", "--aoi", files[0])
    assert [file.read_bytes() for file in sorted(Path().glob("crashed*"))] == contents
    run_predict(files[0], "--overwrite")
    assert count_features(files[0]) == {"roads": 2, "crashed": 1}


@pytest.mark.parametrize(
    ("name", "edited"), [("a.csv", "a.csv"), ("a.shp", "a.dbf"), ("a.gpkg", "a.gpkg-wal")]
)
def test_the_ledger_gives_the_origin_of_an_unedited_output(run_predict, name, edited):
    run_predict(name, "--min-score", 0.4)
    origin = find_output_origin(WORKSPACE, Path(name))
    assert (origin.artifact_id, origin.min_score) == ("detections:v1", 0.4)
    with Path(edited).open("a") as file:
        file.write("\n")
    assert find_output_origin(WORKSPACE, Path(name)) is None


def test_equal_outputs_keep_their_own_origins(run_predict):
    run_predict("a.csv", "--min-score", 0.4)
    assert find_output_origin(WORKSPACE, Path("a.csv").copy("copy.csv")).min_score == 0.4
    run_predict("b.csv", "--min-score", 0.8)
    assert [find_output_origin(WORKSPACE, Path(name)).min_score for name in ("a.csv", "b.csv")] == [0.4, 0.8]
    assert find_output_origin(WORKSPACE, Path("copy.csv")) is None
