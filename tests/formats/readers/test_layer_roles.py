import numpy as np
import pyogrio
import pytest
import shapely

from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_labels, read_layout
from fsodkit.formats.readers.aoi import read_complete_areas
from fsodkit.formats.readers.layer_file import read_layer
from fsodkit.formats.readers.vector import locate_features
from tests.label_files import rows, write_image
from tests.stub_detector import NORTH_UP, write_scene

pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")


def write_layer(path, name, geometries, **fields):
    columns = [np.array(values, object) for values in fields.values()]
    wkb = shapely.to_wkb(np.array(geometries, object))
    pyogrio.raw.write(path, wkb, columns, list(fields), layer=name, geometry_type="Unknown")
    return path


def test_role_selects_one_of_several_layers(tmp_path):
    image = write_image(tmp_path / "a.png")
    path = write_layer(tmp_path / "edits.gpkg", "Examples", [shapely.box(1, 2, 11, 12)], label=["boat"])
    write_layer(path, "rejects", [], label=[])

    def read(role):
        return rows(read_layout(discover_layout([image], path, layer_role=role), None, "unknown"))

    assert read("examples") == [("a", "boat", [1, 2, 11, 12])]
    assert read("rejects") == []
    with pytest.raises(InputError, match=r"2 layers of shapes.*Name the one to read 'truth'"):
        read("truth")


def test_image_field_assigns_features_among_images_without_georeference(tmp_path):
    images = [str(write_image(tmp_path / name)) for name in ("a.png", "b.png", "c.png")]
    boxes = [shapely.box(1, -12, 11, -2), shapely.box(3, -14, 13, -4)]
    path = write_layer(tmp_path / "a.gpkg", "boxes", boxes, image=["b.png", "a.png"])
    assert sorted(rows(read_labels(images, path))) == [
        ("a", "object", [3, 4, 13, 14]),
        ("b", "object", [1, 2, 11, 12]),
    ]

    points = write_layer(
        tmp_path / "points.gpkg", "points", [None, shapely.Point(5, -6)], image=["", "c.png"]
    )
    ((scene, indices, geometries),) = locate_features(read_layer(points), points, images)
    assert (scene, indices.tolist(), geometries[0].wkt) == (images[2], [1], "POINT (5 6)")


def test_complete_areas_apply_to_their_own_image_and_may_be_empty(tmp_path):
    images = {str(write_image(tmp_path / name)): np.empty((0, 2)) for name in ("a.png", "b.png")}
    path = write_layer(tmp_path / "edits.gpkg", "examples", [shapely.box(0, 0, 9, 9)])
    write_layer(path, "complete", [], image=[])
    assert [area.area for area in read_complete_areas(path, images).values()] == [0, 0]
    write_layer(
        path, "complete", [shapely.box(0, -10, 10, 0), shapely.box(5, -10, 20, 0)], image=["b.png"] * 2
    )
    assert [area.area for area in read_complete_areas(path, images).values()] == [0, 200]


def test_complete_area_without_an_image_applies_to_the_date_of_its_examples(tmp_path):
    scenes = [str(write_scene(tmp_path / name, (100, 100), [])) for name in ("june.tif", "july.tif")]
    area = shapely.box(*NORTH_UP @ (0, 20), *NORTH_UP @ (20, 0))
    path = write_layer(tmp_path / "checked.gpkg", "complete", [area])

    def measure_areas(*centres):
        by_scene = {scene: np.reshape(xy, (-1, 2)) for scene, xy in zip(scenes, centres, strict=True)}
        return [round(area.area) for area in read_complete_areas(path, by_scene).values()]

    assert measure_areas([50, 50], [10, 10]) == [0, 400]
    assert measure_areas([50, 50], []) == [400, 0]
    with pytest.raises(InputError, match="several dates"):
        measure_areas([10, 10], [10, 10])
