import pytest
import shapely
from rasterio import Affine

from fsodkit.errors import InputError
from fsodkit.formats import reprojection
from fsodkit.formats.labels import read_labels
from tests.label_files import geotiff, layer, rows, write, write_image

BOX = shapely.box(500_000, -10, 500_005, 0)
BOX_PX = [20, 30, 30, 50]
# On the equator, at the zone's meridian, a degree is 111,275 m east and 110,530 m north on the grid.
BOX_DEGREES = shapely.box(15, -10 / 110_530, 15 + 5 / 111_275, 0)


@pytest.fixture
def scene(tmp_path):
    return geotiff(tmp_path / "a.tif")


def geojson(path, shape, **members):
    feature = {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(shape)}
    return write(path, {"type": "FeatureCollection", **members, "features": [feature]})


@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "shp", "fgb"])
def test_labels_in_degrees_project_to_known_pixels(tmp_path, scene, suffix):
    labels = layer(tmp_path / f"l.{suffix}", [BOX_DEGREES], "EPSG:4326", label=["chêne"], score=[0.5])
    data = read_labels([scene], labels)
    assert (rows(data), data.warning_counts, data.dataset.instances.scores[0]) == (
        [("a", "chêne", BOX_PX)],
        {},
        0.5,
    )


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (Affine(0.5, 0, 499_990, 0, 0.5, -15), [20, 10, 30, 30]),
        (Affine(0, 0.5, 499_990, 0.5, 0, -15), [10, 20, 30, 30]),
        (Affine(0.3, 0.4, 499_985, 0.4, -0.3, -5), [10, 18, 32, 38]),
    ],
    ids=["south-up", "transposed", "rotated"],
)
def test_the_full_affine_is_inverted(tmp_path, transform, expected):
    labels = layer(tmp_path / "l.gpkg", [BOX_DEGREES], "EPSG:4326")
    assert rows(read_labels([geotiff(tmp_path / "a.tif", transform)], labels)) == [("a", "object", expected)]


def test_latitude_and_longitude_swapped_fails_with_both_extents(tmp_path, scene):
    labels = geojson(tmp_path / "l.geojson", shapely.box(0, 15, 0.001, 15.001))
    message = r"x 0 to 0.001, y 15 to 15.001 \(EPSG:4326\).*x 499990 to 500040, y -25 to 15 \(EPSG:32633\)"
    with pytest.raises(InputError, match=message):
        read_labels([scene], labels)


def test_legacy_geojson_crs_member_is_used(tmp_path, scene):
    metres = 111_319.490793  # A degree on Web Mercator's equator.
    shape = shapely.transform(BOX_DEGREES, lambda xy: xy * metres)
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}
    assert rows(read_labels([scene], geojson(tmp_path / "l.json", shape, crs=crs)))[0][2] == BOX_PX


def test_a_shapefile_without_prj_and_projected_geojson_take_the_scenes_crs(tmp_path, scene):
    for labels in (layer(tmp_path / "l.shp", [BOX], None), geojson(tmp_path / "l.geojson", BOX)):
        data = read_labels([scene], labels)
        assert rows(data)[0][2] == BOX_PX
        assert data.warning_counts == {"images taken to share the labels' coordinates, for want of a CRS": 1}
    with pytest.raises(InputError, match=r"\(no CRS\).*EPSG:32633"):
        read_labels([scene], layer(tmp_path / "degrees.shp", [BOX_DEGREES], None))


def test_boxes_drawn_in_qgis_on_an_image_without_a_georeference(tmp_path):
    plain = write_image(tmp_path / "a.png")
    assert (
        rows(read_labels([plain], layer(tmp_path / "l.shp", [shapely.box(20, -50, 30, -30)], None)))[0][2]
        == BOX_PX
    )
    with pytest.raises(InputError, match="smaller than a pixel"):
        read_labels([plain], geojson(tmp_path / "l.geojson", shapely.box(15, 45, 15.001, 45.001)))


def test_null_geometries_points_blank_classes_and_far_labels_are_counted(tmp_path, scene):
    shapes = [None, shapely.Point(15, 0), BOX_DEGREES, shapely.box(105, 0, 106, 1), BOX_DEGREES]
    labels = layer(tmp_path / "l.gpkg", shapes, "EPSG:4326", label=["a", "a", None, "a", "a"])
    data = read_labels([scene], labels)
    assert rows(data) == [("a", "a", BOX_PX)]
    assert data.warning_locations == {
        "labels dropped for having no geometry": ["l.gpkg, feature 1"],
        "labels dropped for being points or lines": ["l.gpkg, feature 2"],
        "labels dropped for having no class": ["l.gpkg, feature 3"],
        "labels dropped for lying outside the image": ["l.gpkg, feature 4"],
    }


def test_multipolygon_is_one_instance_with_a_warning(tmp_path, scene):
    parts = shapely.MultiPolygon([BOX, shapely.box(500_010, -10, 500_015, -5)])
    data = read_labels([scene], layer(tmp_path / "l.gpkg", [parts]))
    assert (rows(data), data.dataset.instances.areas[0]) == ([("a", "object", [20, 30, 50, 50])], 300)
    assert data.warning_counts == {"labels in several parts, each kept as one object": 1}


def test_geometry_takes_precedence_over_stale_pixel_columns(tmp_path, scene):
    labels = layer(tmp_path / "l.gpkg", [BOX], xmin=[1], ymin=[1], xmax=[5], ymax=[5])
    assert rows(read_labels([scene], labels)) == [("a", "object", BOX_PX)]


def test_one_layer_over_several_scenes(tmp_path, scene):
    geotiff(tmp_path / "b.tif", Affine(0.5, 0, 500_040, 0, -0.5, 15))
    data = read_labels([tmp_path], layer(tmp_path / "l.gpkg", [shapely.box(500_035, -10, 500_045, 0)]))
    assert rows(data) == [("a", "object", [90, 30, 100, 50]), ("b", "object", [0, 30, 10, 50])]
    assert data.warning_counts["labels that fall on several images, kept in each"] == 1


def test_shapefile_field_names_truncated_to_ten_characters(tmp_path, scene):
    labels = layer(tmp_path / "l.shp", [BOX], vessel_category=["tug"], note=["x"])
    assert rows(read_labels([scene], labels, label_field="vessel_category"))[0][1] == "tug"
    with pytest.raises(InputError, match=r"no field 'kind'.*'vessel_cat', 'note'"):
        read_labels([scene], labels, label_field="kind")


@pytest.mark.parametrize(
    ("fields", "classes"),
    [
        ({"Class_Name": ["b", "a", "a"], "class_id": [2, 1, 1], "who": ["x", "y", "y"]}, ("a", "b")),
        ({"class": [2.0, 1.0, 1.0]}, ("1", "2")),
        ({"Klasse": ["b", "a", "a"], "osm_id": ["n1", "n2", "n3"], "source": ["s"] * 3}, ("a", "b")),
        ({"class": ["x", "y", "y"], "label": ["b", "a", "a"]}, ("a", "b")),
        ({"building": ["yes"] * 3, "name": ["hidden", "hidden", None], "area": [1, 2, 3]}, ("object",)),
        ({"class": ["x", "x", "y"], "label": ["b", "a", "a"]}, None),
        ({"colour": ["x", "x", "y"], "owner": ["b", "a", "a"]}, None),
        ({"name": ["Ada", "Bea", "Cy"]}, None),
        ({"obj_type": [1, 2, 2]}, ("1", "2")),
        ({"Classvalue": [1, 2, 2]}, ("1", "2")),
    ],
)
def test_class_field_is_inferred_only_when_unambiguous(tmp_path, scene, fields, classes):
    labels = layer(tmp_path / "l.gpkg", [BOX] * 3, **fields)
    if classes is None:
        with pytest.raises(InputError, match=f"--label-field .*{', '.join(map(repr, fields))}"):
            read_labels([scene], labels)
    data = read_labels([scene], labels, label_field=None if classes else "none")
    assert (data.dataset.classes, len(data.dataset.instances)) == (classes or ("object",), 3)


def test_invalid_label_layers_are_rejected(tmp_path, scene):
    layer(tmp_path / "two.gpkg", [BOX], table="ships")
    for labels, message in {
        layer(tmp_path / "two.gpkg", [BOX], table="area"): "2 layers.*'ships', 'area'",
        layer(tmp_path / "points.gpkg", [BOX.centroid]): "only points or lines",
        write(tmp_path / "empty.geojson", ""): "it is empty",
        write(tmp_path / "text.gpkg", "text"): "cannot be read as a layer",
    }.items():
        with pytest.raises(InputError, match=message):
            read_labels([scene], labels)


def test_upper_case_shapefile_sidecars_are_inputs(tmp_path, scene):
    layer(tmp_path / "boxes.shp", [BOX], label=["ship"])
    parts = {file.rename(file.with_name(file.name.upper())) for file in list(tmp_path.glob("boxes.*"))}
    data = read_labels([scene], tmp_path / "BOXES.SHP")
    assert rows(data) == [("a", "ship", BOX_PX)]
    assert len(data.files) == len(parts) and all(any(map(part.samefile, data.files)) for part in parts)


def test_several_layers_label_one_scene(tmp_path, scene):
    layer(tmp_path / "ships.shp", [BOX], label=["ship"])
    layer(tmp_path / "planes.shp", [shapely.box(500_010, -10, 500_015, 0)], label=["plane"])
    data = read_labels([tmp_path])
    assert rows(data) == [("a", "plane", [40, 30, 50, 50]), ("a", "ship", BOX_PX)]
    layer(tmp_path / "found.shp", [BOX], label=["Ship"])
    with pytest.raises(InputError, match=r"class 'ship' in both .*found\.shp and .*ships\.shp"):
        read_labels([tmp_path])


def test_a_layer_for_each_scene_opens_each_scene_once(tmp_path, monkeypatch):
    for i in range(3):
        geotiff(tmp_path / f"{i}.tif", Affine(0.5, 0, 499_990 + 50 * i, 0, -0.5, 15))
        layer(tmp_path / f"boxes_{i}.gpkg", [shapely.box(500_000 + 50 * i, -10, 500_005 + 50 * i, 0)])
    opened = []
    open_raster = reprojection.open_raster
    monkeypatch.setattr(reprojection, "open_raster", lambda path: opened.append(path) or open_raster(path))
    assert rows(read_labels([tmp_path])) == [(name, "object", BOX_PX) for name in "012"]
    assert len(opened) == 3
