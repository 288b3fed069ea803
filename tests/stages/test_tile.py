import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from PIL import Image
from pycocotools import mask
from pycocotools.coco import COCO
from rasterio.crs import CRS
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.scenes import tile_writer
from fsodkit.scenes.reader import Scene
from fsodkit.synthetic.scenes import write_synthetic_dataset
from tests.http_server import serve_directory
from tests.scenes.rasters import UTM, noise, render_scene, write

SMALL = ("--size", 32, "--overlap", 8)


def window(tile):
    return tile.x, tile.y, tile.x + tile.width, tile.y + tile.height


def summary(directory):
    return json.loads((directory / "manifest.json").read_text())["summary"]


def assert_pictures_match(directory, scene_path, tolerance=0, **options):
    for tile in read_tiles(directory).images:
        rgb, valid = render_scene(tile.path, **options)
        expected_rgb, expected_valid = render_scene(scene_path, window(tile), **options)
        assert np.abs(rgb.astype(int) - expected_rgb).mean() <= tolerance
        assert np.array_equal(valid, expected_valid)


def test_default_tiles_keep_values_bands_nodata_and_place(cli, tmp_path):
    values = noise(5, 50, 70, "uint16", high=60_000)
    write(tmp_path / "a.tif", values, nodata=0, descriptions="blue green red nir swir", **UTM)
    directory = cli("tile", "a.tif", *SMALL).path
    tiles = read_tiles(directory).images
    assert [(t.x, t.y) for t in tiles] == [(x, y) for y in (0, 18) for x in (0, 24, 38)]
    assert sorted(p.name for p in (directory / "images").iterdir()) == sorted(f"{t.id}.tif" for t in tiles)
    for tile in tiles:
        with rasterio.open(tile.path) as file:
            assert np.array_equal(file.read(), values[:, tile.y : tile.y + 32, tile.x : tile.x + 32])
            assert (file.dtypes[0], file.nodata, file.crs.to_epsg()) == ("uint16", 0, 32631)
            assert file.descriptions[3] == "nir"
            assert file.transform == Affine(0.5, 0, 500_000 + tile.x / 2, 0, -0.5, 4_650_000 - tile.y / 2)
    assert summary(directory)["radiometry"]["a"]["bands"] == [3, 2, 1]
    assert Image.open(directory / "contact_sheet.jpg").width > 1000


def varied_scene(path, kind):
    ramp = np.add.outer(np.arange(40), np.arange(50)) * np.array([1, 2, 1.5])[:, None, None] + 5
    shown = np.add.outer(np.arange(40), np.arange(50)) > 15
    alpha = shown[None] * 255
    if kind == "palette":
        palette = {i: (i, 255 - i, 40, 255 * bool(i)) for i in range(256)}
        return write(path.with_suffix(".png"), (ramp[:1] * shown).astype("uint8"), palette=palette)
    values, dtype, options = {
        "16-bit": (ramp * shown * 30, "uint16", {"nodata": 0}),
        "NaN": (np.where(shown, ramp / 500, np.nan), "float32", {}),
        "mask": (ramp, "uint8", {"mask": shown}),
        "alpha": (np.vstack([ramp, alpha]), "uint8", {}),
        "fifth alpha": (
            np.vstack([ramp, ramp[:1], alpha]),
            "uint16",
            {"kinds": "blue green red undefined alpha"},
        ),
        "near-infrared": (np.vstack([ramp, ramp[:1] * shown]), "uint8", {}),
    }[kind]
    return write(path, values.astype(dtype), **options, **UTM)


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
@pytest.mark.parametrize(
    "kind", ["16-bit", "NaN", "mask", "alpha", "fifth alpha", "near-infrared", "palette"]
)
def test_a_tile_gives_the_picture_of_its_window(kind, suffix, cli, tmp_path):
    path = varied_scene(tmp_path / "a.tif", kind)
    directory = cli("tile", path, *SMALL, "--format", suffix).path
    assert_pictures_match(directory, path, tolerance=5 if suffix == "jpg" else 0)
    with Scene(path) as scene, Scene(directory / f"images/a_0_0.{suffix}") as tile:
        assert tile.radiometry == scene.radiometry


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_tiles_remember_chosen_bands_even_when_tiled_again(suffix, cli, tmp_path):
    path = varied_scene(tmp_path / "a.tif", "fifth alpha")
    directory = cli("tile", path, *SMALL, "--format", suffix, "--bands", "4,3,2").path
    assert_pictures_match(directory, path, bands=(4, 3, 2))
    corner = directory / f"images/a_18_8.{suffix}"
    assert_pictures_match(cli("tile", corner, "--size", 20, "--overlap", 0).path, corner)
    assert "cut to show bands 4,3,2" in cli("tile", corner, "--bands", "1,2,3").stderr


def test_near_infrared_is_no_longer_tagged_alpha_in_tiles(cli, tmp_path):
    directory = cli("tile", varied_scene(tmp_path / "a.tif", "near-infrared")).path
    with rasterio.open(directory / "images/a_0_0.tif") as file:
        assert [kind.name for kind in file.colorinterp] == ["red", "green", "blue", "undefined"]


@pytest.mark.parametrize(
    "axes",
    [(0.5, 0, 0, -0.5), (0.5, 0, 0, 0.5), (0.4, 0.3, 0.3, -0.4)],
    ids=["north-up", "south-up", "rotated"],
)
def test_a_known_longitude_and_latitude_lands_on_its_pixel(axes, cli, tmp_path):
    # 3° E, 42° N is 500,000 E, 4,649,776.22 N in UTM zone 31; each grid puts it at the position 45, 40 px.
    a, b, d, e = axes
    transform = Affine(a, b, 500_000 - 45 * a - 40 * b, d, e, 4_649_776.22 - 45 * d - 40 * e)
    write(tmp_path / "a.tif", noise(3, 56, 56), crs="EPSG:32631", transform=transform)
    shape = shapely.geometry.mapping(shapely.Point(3, 42).buffer(2e-5))
    feature = {"type": "Feature", "properties": {"label": "tank"}, "geometry": shape}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    directory = cli("tile", "a.tif", "--labels", "a.geojson", *SMALL).path
    tiles = read_tiles(directory)
    ((box,), (index,)) = tiles.instances.boxes, tiles.instances.image_indices
    assert tiles.images[index].id == "a_24_24"
    assert (box[:2] + box[2:]) / 2 == pytest.approx((21, 16), abs=0.02)
    with rasterio.open(tiles.images[index].path) as file:
        assert file.xy(16, 21, offset="ul") == pytest.approx((500_000, 4_649_776.22), abs=1e-3)
    meta, _, footprints, (names, *_) = pyogrio.raw.read(directory / "index.gpkg")
    footprints = shapely.from_wkb(footprints)
    assert CRS.from_user_input(meta["crs"]).to_epsg() == 32631
    assert shapely.area(footprints) == pytest.approx([256] * 4)
    assert names[shapely.contains_xy(footprints, 500_000, 4_649_776.22)].tolist() == ["a_24_24.tif"]


def test_one_file_name_in_two_folders_and_two_crss(cli, tmp_path):
    write(tmp_path / "east/a.tif", np.full((1, 8, 8), 1, "uint8"), **UTM | {"crs": "EPSG:32632"})
    write(tmp_path / "west/a.tif", np.full((1, 8, 8), 2, "uint8"), **UTM)
    directory = cli("tile", ".").path
    assert {t.scene: render_scene(t.path)[0].max() for t in read_tiles(directory).images} == {
        "east_a": 1,
        "west_a": 2,
    }
    meta, _, footprints, _ = pyogrio.raw.read(directory / "index.gpkg")
    assert meta["crs"] == "EPSG:4326"
    assert shapely.bounds(shapely.from_wkb(footprints))[:, 0] == pytest.approx([9, 3])
    assert cli("tile", ".").path == directory  # the workspace inside the folder is not taken for input


def test_a_side_shorter_than_the_tile_is_still_cut_along_the_other(cli, tmp_path):
    write(tmp_path / "a.tif", np.ones((1, 525, 6402), "uint8"))
    (tmp_path / "a.csv").write_text("image_path,xmin,ymin,xmax,ymax,label\na.tif,6390,500,6402,560,ship\n")
    directory = cli("tile", "a.tif", "--labels", "a.csv").path
    tiles = read_tiles(directory)
    assert [window(t) for t in tiles.images] == [(x, 0, x + 800, 525) for x in [*range(0, 5401, 600), 5602]]
    assert tiles.instances.boxes.tolist() == [[788, 500, 800, 525]]
    assert not (directory / "index.gpkg").exists()
    pictures = cli("tile", "a.tif", "--format", "jpg").path / "images"
    assert {path.suffix for path in pictures.iterdir()} == {".jpg"}


def test_a_nodata_collar_is_skipped_but_one_valid_pixel_keeps_a_tile(cli, tmp_path):
    values = np.zeros((3, 32, 104), "uint8")
    values[..., :20], values[1, 31, 103] = 9, 9
    write(tmp_path / "a.tif", values, nodata=0)
    directory = cli("tile", "a.tif", *SMALL).path
    assert [tile.x for tile in read_tiles(directory).images] == [0, 72]
    assert summary(directory)["notes"] == {"tiles skipped as all nodata": 2}


def test_splits_are_tiled_with_their_subsets_ids_and_classes(cli, tmp_path):
    write_synthetic_dataset(tmp_path / "set", scenes=4, size=400, seed=0)
    splits = read_splits(cli("prepare-splits", "set", "--novel", "tank", "--test-fraction", 0.25).path)
    directory = cli("tile", "--size", 256, "--overlap", 112).path
    tiles = read_tiles(directory)
    assert (tiles.classes, tiles.novel) == (splits.classes, ("tank",))
    assert {(t.scene, t.subset) for t in tiles.images} == {(i.id, i.subset) for i in splits.images}
    georeferenced = (
        tiles.instances.boxes
        + np.array([(t.x, t.y) * 2 for t in tiles.images])[tiles.instances.image_indices]
    )
    for id, box, label in zip(
        splits.instances.ids, splits.instances.boxes, splits.instances.labels, strict=True
    ):
        pieces = tiles.instances.ids == id
        assert np.abs(georeferenced[pieces] - box).max(axis=1).min() < 1e-5
        assert set(tiles.instances.labels[pieces]) == {label}
    coco = COCO(directory / "annotations.json")
    assert len(coco.anns) == len(tiles.instances) > len(splits.instances)
    largest = max(coco.anns.values(), key=lambda row: row["area"])
    assert mask.area(coco.annToRLE(largest)) == pytest.approx(largest["area"], rel=0.03)


def test_same_inputs_give_the_same_bytes_and_a_changed_sidecar_is_not_reused(cli, tmp_path):
    write(tmp_path / "a.png", noise(3, 8, 8), **UTM)
    first, again = cli("tile", "a.png").path, cli("tile", "a.png", "--force").path
    for name in ("index.gpkg", "annotations.json", "images/a_0_0.tif"):
        assert (first / name).read_bytes() == (again / name).read_bytes()
    (tmp_path / "a.png.aux.xml").unlink()
    assert not (cli("tile", "a.png").path / "index.gpkg").exists()


def test_an_interrupted_run_goes_on_from_its_finished_tiles(cli, tmp_path, monkeypatch):
    path = write(tmp_path / "a.tif", noise(3, 32, 152))
    encode, done, stop = tile_writer.TileWriter._encode_geotiff, [], [120]

    def interrupted(self, block, valid, x, y):
        if x in stop:
            raise KeyboardInterrupt
        done.append(x)
        return encode(self, block, valid, x, y)

    monkeypatch.setattr(tile_writer.TileWriter, "_encode_geotiff", interrupted)
    assert cli("tile", path, *SMALL).exit_code == 130
    assert not list(tmp_path.glob("fsodkit-workspace/tiles/*"))
    stop.clear()
    assert_pictures_match(cli("tile", path, *SMALL).path, path)
    assert sorted(done) == [0, 24, 48, 72, 96, 120]


def test_a_url_is_tiled_by_ranges(cli, tmp_path, monkeypatch):
    path = write(tmp_path / "served/a.tif", noise(3, 40, 40, "uint16"), driver="COG", **UTM)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_directory(path.parent) as address:
        directory = cli("tile", f"{address}/a.tif?token=1", *SMALL).path
        missing = cli("tile", f"{address}/b.tif")
    assert [tile.id for tile in read_tiles(directory).images] == ["a_0_0", "a_8_0", "a_0_8", "a_8_8"]
    assert_pictures_match(directory, path)
    assert missing.exit_code == 2 and f"{address}/b.tif" in missing.stderr


@pytest.mark.parametrize("keep", [0, 0.01, 0.6, 0.98])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.jp2"])
def test_a_truncated_file_exits_2_and_names_itself(name, keep, cli, tmp_path):
    path = write(tmp_path / name, noise(3, 128, 128))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    result = cli("tile", name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{path}: cannot be read" in result.stderr


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {}), ("a.png", {}), ("a.tif", {"compress": "lzw"})])
def test_a_file_with_a_hole_exits_2(name, options, cli, tmp_path):
    path = write(tmp_path / name, noise(3, 128, 128, high=60), **options)
    data = path.read_bytes()
    path.write_bytes(data[:2000] + bytes(1500) + data[3500:])
    result = cli("tile", name)
    assert result.exit_code == 2 and f"{path}: cannot be read" in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "prepare-splits"),
        (["gone.tif"], "gone.tif: no such file"),
        (["a.tif", "--size", 100], "try --overlap 25"),
        (["a.tif", "--format", "gif"], "'tif', 'png' or 'jpg'"),
        (["a.tif", "--bands", "1,2"], "invalid bands 1,2"),
        (["a.tif", "--data", "splits:v1"], "one or the other"),
        (["--labels", "a.csv"], "needs its scenes"),
        (["a.tif", "--label-field", "kind"], "--labels, which was not given"),
        (["blank.tif"], "blank.tif: every pixel is nodata"),
        (["complex.tif", "--format", "png"], "complex data (complex64) has no picture"),
        (["2000000.vrt"], "past the limit of 1,000,000 px a side"),
        (["90000.vrt", *SMALL], "14,062,500 tiles, past the limit of 2,000,000"),
    ],
)
def test_refusals(args, message, cli, tmp_path):
    write(tmp_path / "a.tif", noise(3, 4, 4))
    write(tmp_path / "blank.tif", np.zeros((1, 4, 4), "uint8"), nodata=0)
    write(tmp_path / "complex.tif", noise(1, 4, 4, "complex64"))
    for side in (90_000, 2_000_000):
        band = '<VRTRasterBand dataType="Byte" band="1"/>'
        Path(f"{side}.vrt").write_text(
            f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">{band}</VRTDataset>'
        )
    result = cli("tile", *args)
    assert result.exit_code == 2 and message in result.stderr


def test_every_real_raster_tiles_exactly_except_the_empty_one(cli, real_data):
    result = cli("tile", real_data / "geo-variety", real_data / "geo-labelled")
    scenes = {s["id"]: s for s in json.loads((result.path / "annotations.json").read_text())["scenes"]}
    tiles = read_tiles(result.path).images
    assert scenes.keys() - {tile.scene for tile in tiles} == {"all-nodata"}
    assert "all-nodata.tif: every pixel is nodata" in result.stderr
    for tile in tiles:
        with Scene(scenes[tile.scene]["path"]) as scene, Scene(tile.path) as cut:
            own = (0, 0, tile.width, tile.height)
            assert np.array_equal(cut.read(own).values, scene.read(window(tile)).values, equal_nan=True)
            assert (cut.dtype, str(cut.nodata)) == (scene.dtype, str(scene.nodata)), tile.id
            if tile.scene != "sar_hh":
                assert all(map(np.array_equal, cut.picture(own), scene.picture(window(tile)), strict=True)), (
                    tile.id
                )
            if scene.georeference:
                expected = scene.georeference.to_map([(tile.x + 1, tile.y + 2)])
                assert cut.georeference.to_map([(1, 2)]) == pytest.approx(expected, abs=1e-6), tile.id


@pytest.mark.parametrize(
    ("scene", "labels", "objects"),
    [
        ("buildings/sample_geotiff.tif", "buildings/geotiff_labels.geojson", 43),
        ("trees/OSBS_029.tif", "trees/OSBS_029.xml", 61),
    ],
)
def test_real_labels_all_reach_a_tile(scene, labels, objects, cli, real_data):
    root = real_data / "geo-labelled"
    directory = cli("tile", root / scene, "--labels", root / labels, "--size", 300, "--overlap", 100).path
    assert summary(directory)["objects"] == objects
    assert 70 < np.median(render_scene(read_tiles(directory).images[0].path)[0]) < 190
