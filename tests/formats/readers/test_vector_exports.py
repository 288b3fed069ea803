"""Vector layers as Google Earth, xView and drone software export them."""

import zipfile

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.structures.instances import Origin
from tests.formats.readers.test_vector import BOX, BOX_DEGREES, BOX_PX
from tests.label_files import NORTH_UP, UTM, geotiff, layer, rows, write

RING = " ".join(f"{x!r},{y!r},0" for x, y in BOX_DEGREES.exterior.coords)
POLYGON = f"<Polygon><outerBoundaryIs><LinearRing><coordinates>{RING}</coordinates></LinearRing></outerBoundaryIs></Polygon>"  # noqa: E501


def build_kml(folders, extra=""):
    body = ""
    for directory, names in folders.items():
        placemarks = "".join(f"<Placemark><name>{name}</name>{POLYGON}</Placemark>" for name in names)
        body += f"<Folder><name>{directory}</name>{placemarks}</Folder>" if directory else placemarks
    return f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}{extra}</Document></kml>'


def write_raster(path, pixels, transform=NORTH_UP, **options):
    band_count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, UTM, transform, pixels.dtype, **options
    ) as raster:
        raster.write(pixels)


def generate_texture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 10, 12), np.uint8)
    return blocks.repeat(10, 1).repeat(10, 2)


@pytest.mark.parametrize("suffix", ["kml", "kmz"])
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ({"tanks": ["tank", "tank"]}, ["tank", "tank"]),
        ({"tanks": ["tank"], "roofs": ["roof"]}, ["tank", "roof"]),
        ({"tank": ["Untitled Polygon"] * 2, "roof": ["Polygone sans titre"]}, ["tank", "tank", "roof"]),
        ({"tank": ["North", "South"], "roof": ["Barn"]}, ["tank", "tank", "roof"]),
        ({"site": ["tank 1", "tank 2", "roof 1"]}, ["tank", "tank", "roof"]),
        ({"site": ["B 737", "B 747", "B 737"]}, ["B 737", "B 747", "B 737"]),
        ({"tanks": ["tank", "Untitled Polygon"]}, ["tank", "tank"]),
        ({"": ["Untitled Polygon", ""]}, ["object", "object"]),
    ],
)
def test_kml_classes_come_from_placemark_or_folder_names(tmp_path, folders, expected, suffix):
    labels = tmp_path / f"drawn.{suffix}"
    if suffix == "kml":
        write(labels, build_kml(folders))
    else:
        with zipfile.ZipFile(labels, "w") as archive:
            archive.writestr("doc.kml", build_kml(folders))
    assert rows(read_labels([geotiff(tmp_path / "a.tif")], labels)) == [
        ("a", name, BOX_PX) for name in expected
    ]


def test_kml_pins_and_overlays_are_reported_and_unique_names_are_rejected(tmp_path, caplog):
    scene = geotiff(tmp_path / "a.tif")
    extra = (
        "<Placemark><name>gate</name><Point><coordinates>15,0</coordinates></Point></Placemark>"
        "<GroundOverlay><name>plan</name><Icon><href>plan.png</href></Icon><LatLonBox><north>1</north>"
        "<south>-1</south><east>16</east><west>14</west></LatLonBox></GroundOverlay>"
    )
    labels = write(tmp_path / "drawn.kml", build_kml({"tank": ["North", "South"]}, extra))
    with pytest.raises(InputError, match=r"never repeat.*'folder'"):
        read_labels([scene], labels)
    data = read_labels([scene], labels, label_field="folder")
    assert rows(data) == [("a", "tank", BOX_PX)] * 2
    assert data.warning_counts == {"labels dropped for being points or lines": 1}
    assert "'plan' is an image overlay" in caplog.text


@pytest.mark.parametrize("misspelled_type", ["feature", "Feature ", "Featur", "Polygon"])
def test_a_geojson_feature_with_a_misspelled_type_is_not_skipped(tmp_path, misspelled_type):
    geometry = shapely.geometry.mapping(BOX_DEGREES)
    features = [
        {"type": name, "properties": {}, "geometry": geometry} for name in ("Feature", misspelled_type)
    ]
    labels = write(tmp_path / "boxes.geojson", {"type": "FeatureCollection", "features": features})
    with pytest.raises(InputError, match=f"feature 2 has the type '{misspelled_type}'"):
        read_labels([geotiff(tmp_path / "a.tif")], labels)


def test_xview_features_lie_on_the_image_that_they_name(tmp_path):
    scenes = [geotiff(tmp_path / name) for name in ("7.tif", "8.tif")]
    fields = {
        "bounds_imcoords": ["10,10,30,22", "50,14,70,26", "1,1,5,5"],
        "cat_id": ["10400100AA", "10400100BB", "10400100CC"],
        "type_id": [18, 73, 18],
        "image_id": ["7.tif", "8.tif", "9.tif"],
    }
    data = read_labels(scenes, layer(tmp_path / "xview.geojson", [BOX_DEGREES] * 3, "EPSG:4326", **fields))
    assert rows(data) == [("7", "18", [10, 10, 30, 22]), ("8", "73", [50, 14, 70, 26])]
    assert data.warning_counts == {"labels dropped because their image is missing": 1}


@pytest.mark.parametrize(
    ("fields", "scores", "examples"),
    [
        ({"Confidence": [0.5, 0.25]}, [0.5, 0.25], [False, False]),
        ({"probability": [0.5, 0.25]}, [0.5, 0.25], [False, False]),
        ({"conf": ["high", "high"]}, [1, 1], [False, False]),
        ({"score": [1, 1], "source": ["example", "model"]}, [1, 1], [True, False]),
        ({"score": [1, 1], "source": ["example", "survey"]}, [1, 1], [False, False]),
        ({"source": ["example", "model"]}, [1, 1], [False, False]),
    ],
)
@pytest.mark.parametrize("suffix", ["shp", "csv"])
def test_score_and_source_fields_are_equivalent_in_layers_and_tables(
    tmp_path, suffix, fields, scores, examples
):
    labels = tmp_path / f"boxes.{suffix}"
    if suffix == "shp":
        layer(labels, [BOX] * 2, **fields)
    else:
        lines = ["1,2,3,4," + ",".join(map(str, row)) for row in zip(*fields.values(), strict=True)]
        write(labels, "\n".join(["xmin,ymin,xmax,ymax," + ",".join(fields), *lines]))
    dataset = read_labels([geotiff(tmp_path / "a.tif")], labels).dataset
    assert dataset.classes == ("object",)
    assert (dataset.instances.scores.tolist(), (dataset.instances.origin == Origin.EXAMPLE).tolist()) == (
        scores,
        examples,
    )


@pytest.mark.parametrize("copy", ["identical", "cropped", "jpeg", "coarser"])
def test_elevation_model_and_copy_do_not_duplicate_labels(tmp_path, copy):
    pixels = generate_texture(0)
    write_raster(tmp_path / "ortho.tif", pixels)
    write_raster(tmp_path / "dtm.tif", pixels[:1].astype(np.float32))
    copy_path = tmp_path / "ortho.copy.tif"
    if copy == "cropped":
        write_raster(copy_path, pixels[:, 5:, 7:], NORTH_UP @ Affine.translation(7, 5))
    elif copy == "coarser":
        write_raster(copy_path, pixels[:, ::2, ::2], NORTH_UP @ Affine.scale(2))
    else:
        write_raster(copy_path, pixels, compress="jpeg" if copy == "jpeg" else None)
    data = read_labels([tmp_path], layer(tmp_path / "boxes.gpkg", [BOX]))
    assert rows(data) == [("ortho", "object", BOX_PX)]
    assert len(data.dataset.images) == 1
    assert sorted(data.warning_counts.values()) == [1, 1]


def test_another_date_and_a_separate_float_scene_keep_their_labels(tmp_path):
    write_raster(tmp_path / "jan.tif", generate_texture(0))
    write_raster(tmp_path / "feb.tif", generate_texture(1))
    radar = generate_texture(2)[:1].astype(np.float32)
    write_raster(tmp_path / "radar.tif", radar, NORTH_UP @ Affine.translation(120, 0))
    labels = layer(tmp_path / "boxes.gpkg", [BOX, shapely.transform(BOX, lambda xy: np.add(xy, (60, 0)))])
    assert rows(read_labels([tmp_path], labels)) == [
        (name, "object", BOX_PX) for name in ("feb", "jan", "radar")
    ]
