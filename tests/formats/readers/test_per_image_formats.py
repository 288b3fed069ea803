"""VOC XML, DOTA, YOLO and iSAID's masks."""

import numpy as np
import pytest
from PIL import Image

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.structures.shapely_conversion import convert_to_shapely
from tests.label_files import rows, voc, write, write_image


def read(directory, name, text):
    write_image(directory / "images/a.png")
    write(directory / name, text)
    return read_labels([directory])


def test_voc_is_one_based_keeps_difficult_and_ignores_parts(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>5</xmin></bndbox></part><difficult>1</difficult>"
    data = read(
        tmp_path,
        "a.xml",
        voc(("person", (1, 1, 100, 80), part), ("dog", (11, 11, 11, 20)), ("cat", (3, 3, 4, 4))),
    )
    assert rows(data) == [("a", "person", [0, 0, 100, 80]), ("a", "cat", [2, 2, 4, 4])]
    assert data.dataset.instances.difficult.tolist() == [True, False]
    assert data.warning_counts == {"labels dropped for having no width or height": 1}


def test_voc_file_stem_takes_precedence_over_its_filename_element(tmp_path):
    write_image(tmp_path / "images/b.png")
    assert rows(read(tmp_path, "b.xml", voc(("ship", (1, 1, 9, 9)), filename="a.png")))[0][0] == "b"
    (tmp_path / "b.xml").rename(tmp_path / "examples.xml")
    assert rows(read_labels([tmp_path]))[0][0] == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc(("ship", (1, "x", 9, 9))), "object 1: <ymin> must contain a number, not 'x'"),
        (voc(("", (1, 1, 9, 9))), "object 1: it has no <name>"),
        ("<annotation><object>", "not valid XML.*line 1"),
        ('<!DOCTYPE a [<!ENTITY e "e">]><annotation>&e;</annotation>', "defines XML entities"),
    ],
)
def test_voc_errors_report_the_source_location(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.xml", text)


def test_dota_keeps_polygons_and_difficulty(tmp_path):
    data = read(tmp_path, "a.txt", "20 10 30 20 20 30 10 20 small-vehicle 2\n1 1 5 1 5 5 1 5 storage tank\n")
    assert rows(data) == [("a", "small-vehicle", [10, 10, 30, 30]), ("a", "storage tank", [1, 1, 5, 5])]
    boxes = data.dataset.instances
    assert (boxes.areas.tolist(), boxes.difficult.tolist()) == ([200, 16], [True, False])


def test_yolo_with_yaml_names_scores_polygons_and_backgrounds(tmp_path):
    for name in ("train/a", "val/a", "val/b"):
        write_image(tmp_path / f"images/{name}.png")
    write(tmp_path / "data.yaml", "names:\n  1: no\n  0: ship\n")
    write(tmp_path / "labels/train/a.txt", "1 0.5 0.5 0.1 0.25 0.75\n")
    write(tmp_path / "labels/val/a.txt", "0 0.1 0.25 0.3 0.25 0.3 0.5\n")
    data = read_labels([tmp_path])
    assert rows(data) == [("train_a", "no", [45, 30, 55, 50]), ("val_a", "ship", [10, 20, 30, 40])]
    assert (data.dataset.classes, len(data.dataset.images)) == (("ship", "no"), 3)
    assert (data.dataset.instances.scores.tolist(), data.dataset.instances.areas[1]) == ([0.75, 1], 200)


@pytest.mark.parametrize(
    ("line", "message"), [("0 50 40 10 10", "fractions from 0 to 1"), ("3 .5 .5 .1 .1", "class 3 is not in")]
)
def test_yolo_errors_report_the_line(tmp_path, line, message):
    write(tmp_path / "classes.txt", "ship\n")
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(tmp_path, "labels/a.txt", line)


def test_isaid_box_encloses_all_pixels_of_an_instance(tmp_path):
    ids, colours = np.zeros((2, 80, 100, 3), np.uint8)
    ids[10:20, 30:35] = ids[10:12, 50:55] = (1, 9, 0)
    ids[0:2, 0:3] = (2, 9, 0)
    colours[10:] = (0, 100, 155)
    colours[:10] = (0, 0, 63)
    for directory, name, mask in (("Instance_masks", "id", ids), ("Semantic_masks", "color", colours)):
        Image.fromarray(mask).save(write_image(tmp_path / f"{directory}/images/a_instance_{name}_RGB.png"))
    write_image(tmp_path / "images/a.png")
    data = read_labels([tmp_path])
    assert rows(data) == [("a", "Harbor", [30, 10, 55, 20]), ("a", "ship", [0, 0, 3, 2])]
    assert [polygon.area for polygon in convert_to_shapely(data.dataset.instances)] == [60, 6]
    assert (len(data.dataset.images), len(data.files)) == (1, 2)


def test_blank_lines_among_yolo_names_have_no_class_index(tmp_path):
    write(tmp_path / "classes.txt", "\nplane\n\nship\ntank\n")
    assert rows(read(tmp_path, "labels/a.txt", "1 0.2 0.5 0.2 0.5")) == [("a", "ship", [10, 20, 30, 60])]


def test_voc_object_with_two_boxes_is_rejected(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    labels = write(
        tmp_path / "a.xml", f"<annotation><object><name>ship</name>{box * 2}</object></annotation>"
    )
    with pytest.raises(InputError, match="object 1: it has several <bndbox>"):
        read_labels([write_image(tmp_path / "a.png")], labels)
