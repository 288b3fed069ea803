"""Only a change to pixels, georeference or features invalidates an artifact."""

import hashlib
import sqlite3
import warnings
from contextlib import closing

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import shapely

from fsodkit.artifacts import hashing, sources
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.errors import InputError
from fsodkit.scenes.files import OUTPUT_LAYER_DESCRIPTION, list_layer_files
from fsodkit.scenes.sources import find_scenes, list_scene_files
from tests.artifacts.squares import write_squares
from tests.scenes.rasters import UTM, noise, render_scene, write

WORLD_FILE = "1\n0\n0\n-1\n5\n5\n"


def write_layer(path, layer="examples", label="ship", **options):
    geometry = shapely.to_wkb([shapely.box(0, 0, 4, 4)])
    labels = np.array([label], object)
    options = {"layer": layer, "crs": "EPSG:32631", "geometry_type": "Polygon", **options}
    pyogrio.raw.write(path, geometry, [labels], ["label"], **options)
    return path


def cache_statistics(path):
    with rasterio.open(path) as raster:
        raster.stats()


@pytest.fixture
def is_unchanged(ws, make, monkeypatch):
    """Whether `change()` leaves an artifact of `path` valid. Reuse and `check_sources` must agree."""
    monkeypatch.setattr(hashing, "_is_timestamp_stable", lambda *_: True)

    def check_change(path, change):
        def produce_artifact():
            is_layer = path.suffix in (".gpkg", ".shp")
            return make(sources=list_layer_files(path) if is_layer else list_scene_files([str(path)]))

        artifact = produce_artifact()
        change()
        is_reused = produce_artifact().reused
        if is_reused:
            ws.check_sources(artifact)
        else:
            with pytest.raises(InputError, match="depends on outside files"):
                ws.check_sources(artifact)
        return is_reused

    return check_change


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("PRAGMA journal_mode=WAL; SELECT * FROM examples", True),
        ("UPDATE gpkg_contents SET last_change = '2030-01-01T00:00:00.000Z'; VACUUM", True),
        (
            "PRAGMA journal_mode=WAL; CREATE TABLE layer_styles (qml); INSERT INTO layer_styles VALUES (1);"
            "INSERT INTO gpkg_contents (table_name, data_type) VALUES ('layer_styles', 'attributes')",
            True,
        ),
        ("UPDATE examples SET label = 'boat'", False),
        ("PRAGMA journal_mode=WAL; DELETE FROM examples", False),
        ("UPDATE gpkg_geometry_columns SET srs_id = 4326", False),
    ],
)
def test_a_geopackage_that_is_open_for_editing(is_unchanged, tmp_path, script, expected):
    path = write_layer(tmp_path / "a.gpkg", layer_options={"SPATIAL_INDEX": "NO"})
    with closing(sqlite3.connect(path)) as editor:
        assert is_unchanged(path, lambda: editor.executescript(script)) == expected


def test_an_edit_that_changes_only_the_wal_is_detected(is_unchanged, tmp_path):
    path = write_layer(tmp_path / "a.gpkg")
    with closing(sqlite3.connect(path)) as editor:
        editor.executescript("PRAGMA journal_mode=WAL; SELECT * FROM examples")
        content = path.read_bytes()
        assert not is_unchanged(path, lambda: editor.executescript("DELETE FROM examples"))
        assert path.read_bytes() == content
        assert is_unchanged(path, editor.close)


def test_an_output_layer_counts_only_if_it_is_the_only_layer(is_unchanged, tmp_path):
    output = {"layer": "found", "layer_options": {"DESCRIPTION": OUTPUT_LAYER_DESCRIPTION}}
    project = write_layer(tmp_path / "project.gpkg")
    found = write_layer(tmp_path / "found.gpkg", **output)
    assert is_unchanged(project, lambda: write_layer(project, **output))
    assert not is_unchanged(project, lambda: write_layer(project, "more"))
    assert not is_unchanged(found, lambda: write_layer(found, label="boat", **output))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg", "a.vrt"])
def test_cached_statistics_are_no_change(is_unchanged, tmp_path, name):
    """The PNG and JPEG have their georeference in the `.aux.xml`; a VRT caches statistics in itself."""
    path = tmp_path / name
    rasterio.shutil.copy(write(tmp_path / "source.tif", noise(3, 16, 16), **UTM), path)
    assert is_unchanged(path, lambda: cache_statistics(path))
    metadata = path if name == "a.vrt" else tmp_path / f"{name}.aux.xml"
    text = metadata.read_text()
    assert "STATISTICS_MEAN" in text
    histogram = 'band="1"><Histograms><HistItem><HistMin>0</HistMin></HistItem></Histograms>'
    assert is_unchanged(path, lambda: metadata.write_text(text.replace('band="1">', histogram)))
    nodata = 'band="1"><NoDataValue>9</NoDataValue>'
    assert not is_unchanged(path, lambda: metadata.write_text(text.replace('band="1">', nodata)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.PGW", WORLD_FILE),
        ("a.png.msk", "mask"),
        ("a.png.aux.xml", "<PAMDataset><GeoTransform>5,1,0,5,0,-1</GeoTransform></PAMDataset>"),
    ],
)
def test_an_added_sidecar_is_a_change(is_unchanged, tmp_path, name, content):
    path = write(tmp_path / "a.png", noise(3, 4, 4))
    assert not is_unchanged(path, lambda: (tmp_path / name).write_text(content))


def test_external_overviews_are_no_change(is_unchanged, tmp_path):
    path = write(tmp_path / "a.tif", noise(3, 4, 4), **UTM)
    assert is_unchanged(path, lambda: write(tmp_path / "half.tif", noise(3, 2, 2)).rename(f"{path}.ovr"))


@pytest.mark.parametrize(("has_crs", "has_world_file"), [(True, False), (True, True), (False, True)])
def test_a_prj_counts_only_for_an_image_without_a_crs(is_unchanged, tmp_path, has_crs, has_world_file):
    path = write(tmp_path / "a.tif", noise(3, 4, 4), **(UTM if has_crs else {}))
    if has_world_file:
        (tmp_path / "a.tfw").write_text(WORLD_FILE)
    assert is_unchanged(path, lambda: write_layer(tmp_path / "a.shp")) == has_crs


def test_byte_fingerprints_of_release_0_1_are_checked_as_bytes(ws, tmp_path):
    scene = write(tmp_path / "a.tif", noise(3, 4, 4), **UTM)
    layer = write_layer(tmp_path / "a.gpkg")
    cache_statistics(scene)
    paths = [scene, tmp_path / "a.tif.aux.xml", layer]
    recorded = {str(path): "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    assert sources.find_source_changes(recorded, ws.hashes) == {}
    write_layer(layer, label="boat")
    assert sources.find_source_changes(recorded, ws.hashes) == {str(layer): "has changed"}


def test_an_unchanged_geopackage_is_not_read_again(make, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_is_timestamp_stable", lambda *_: True)
    path = write_layer(tmp_path / "a.gpkg")
    make(sources=[path])
    monkeypatch.setattr(sources, "hash_normalized", lambda path: pytest.fail(f"reread {path}"))
    assert make(sources=[path]).reused


def test_a_vrt_over_a_netcdf_subdataset_is_read_and_tracked(cli, tmp_path):
    for value in (3, 7):
        source = write(tmp_path / "a.tif", noise(2, 8, 8, low=value, high=value + 1), **UTM)
        rasterio.shutil.copy(source, tmp_path / "a.nc", driver="netCDF")
        rasterio.shutil.copy(f'NETCDF:"{tmp_path}/a.nc":Band2', tmp_path / "a.vrt", driver="VRT")
        (tile,) = read_tiles(cli("tile", "a.vrt").path).images
        assert (render_scene(tile.path)[0] == value).all()


def test_an_image_without_a_georeference_opens_without_a_warning_or_filter(tmp_path):
    path = write(tmp_path / "a.png", noise(3, 4, 4))
    with warnings.catch_warnings(action="error"):
        filters = list(warnings.filters)
        assert find_scenes(path)[0].width == 4
        assert warnings.filters == filters


def test_a_world_file_added_after_prepare_splits_requires_new_splits(cli, tmp_path):
    arguments = write_squares(tmp_path / "data")
    first = cli("prepare-splits", *arguments).path
    cache_statistics(tmp_path / "data/scenes/a.tif")
    assert cli("prepare-splits", *arguments).path == first
    assert cli("tile").exit_code == 0
    (tmp_path / "data/scenes/a.tfw").write_text(WORLD_FILE)
    rejected = cli("tile")
    assert rejected.exit_code == 2 and "a.tfw was added" in rejected.stderr
    assert cli("prepare-splits", *arguments).path.name == "v2"
    assert cli("tile").path.name == "v2"
