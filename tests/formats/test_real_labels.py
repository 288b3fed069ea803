"""Every labelled directory of the real data, compared with its published counts."""

import numpy as np
import pytest

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from tests.label_files import rows

TREES = "geo-labelled/trees/"
BUILDINGS = "geo-labelled/buildings/"
SJER = TREES + "2018_SJER_3_252000_4107000_image_477"


@pytest.mark.parametrize(
    ("source", "labels", "images", "objects", "first"),
    [
        ("nwpu-vhr10", None, 650, 3896, ("001", "airplane", [563, 478, 630, 573])),
        ("nwpu-vhr10", "nwpu-vhr10-coco", 650, 3921, ("001", "airplane", [563, 485, 629, 571])),
        ("dior", None, 1, 1, ("00001", "golffield", [132, 236, 684, 672])),
        ("voc-100", None, 100, 273, ("2007_000027", "person", [173, 100, 349, 351])),
        ("vocdevkit-10", None, 10, 28, ("000001", "dog", [47, 239, 195, 371])),
        ("coco-50", None, 50, 382, ("000000006818", "toilet", [186.97, 471.83, 287.64, 527.92])),
        (TREES + "OSBS_029.tif", TREES + "OSBS_029.csv", 1, 61, ("OSBS_029", "Tree", [203, 67, 227, 90])),
        (TREES + "OSBS_029.tif", TREES + "OSBS_029.xml", 1, 61, ("OSBS_029", "Tree", [202, 66, 227, 90])),
        (SJER + ".tif", SJER + "_truth.csv", 1, 7, (SJER.removeprefix(TREES), "0", [1, 103, 82, 235])),
        (TREES + "australia.tif", TREES + "australia.shp", 1, 1, None),
        (BUILDINGS + "sample_geotiff.tif", BUILDINGS + "geotiff_labels.geojson", 1, 43, None),
        (
            BUILDINGS + "sample_geotiff_custom_proj.tif",
            BUILDINGS + "geotiff_custom_proj_labels.geojson",
            1,
            19,
            None,
        ),
    ],
)
def test_counts_and_first_box(real_data, source, labels, images, objects, first):
    data = read_labels([real_data / source], labels and real_data / labels)
    assert (len(data.dataset.images), len(data.dataset.instances)) == (images, objects)
    assert first in (None, rows(data)[0])


@pytest.mark.parametrize(
    ("name", "counts", "missing"),
    [("isaid", {"P0005": 131, "P0003": 59, "P0004": 116}, 1), ("dota", {"P0706": 536, "P1888": 64}, 6)],
)
def test_instance_count_per_scene(real_data, name, counts, missing):
    data = read_labels([real_data / name])
    ids = [image.id for image in data.dataset.images]
    assert dict(zip(ids, np.bincount(data.dataset.instances.image_indices), strict=True)) == counts
    assert data.warning_counts["labelled images that are missing"] == missing


def test_dior_is_read_once_and_invalid_boxes_are_counted(real_data):
    data = read_labels((), real_data / "dior")
    assert len(data.dataset.images) == len(data.files) == 48
    assert data.warning_counts["labels dropped for having no width or height"] == 6
    assert "05195" in str(
        data.warning_locations["labels that reach past the declared size, kept as they are"]
    )
    oriented = read_labels((), real_data / "dior/Annotations/Oriented Bounding Boxes")
    assert rows(oriented)[0] == ("00001", "golffield", [133, 237, 684, 672])


def test_difficult_objects_crowds_and_results(real_data):
    assert read_labels((), real_data / "voc-100").dataset.instances.difficult.sum() == 38
    assert read_labels((), real_data / "coco-50").dataset.instances.ignore.sum() == 5
    results = read_labels((), real_data / "coco-eval/instances_val2014_fakebbox100_results.json")
    assert (len(results.dataset.instances), results.image_ids[0], results.dataset.instances.scores[0]) == (
        734,
        42,
        0.236,
    )


def test_empty_file_is_rejected(real_data):
    with pytest.raises(InputError, match=r"empty.geojson .* it is empty"):
        read_labels([real_data / BUILDINGS], real_data / BUILDINGS / "empty.geojson")
