"""Behaviour common to all formats: detection, image matching and box validation."""

import os

import pytest
from PIL import Image

from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_labels, read_layout
from tests.label_files import coco, rows, voc, write, write_image

HEADER = "image,xmin,ymin,xmax,ymax,label\n"
ONE_SHIP = {
    "nwpu": {"ground truth/a.txt": "( 10, 20),(30, 60),2 \r\n"},
    "dota": {"labelTxt/a.txt": "imagesource:GF\r\ngsd:null\r\n10 20 30 20 30 60 10 60 ship 0\r\n"},
    "yolo": {"labels/a.txt": "1 0.2 0.5 0.2 0.5\n", "classes.txt": "plane\nship\n"},
    "voc": {"Annotations/a.xml": voc(("ship", (11, 21, 30, 60)))},
    "csv": {"boxes.csv": HEADER + "a.png,10,20,30,60,ship\n"},
    "coco": {"annotations/train.json": coco({"bbox": [10, 20, 20, 40]})},
}


def write_dataset(directory, name):
    write_image(directory / "images/a.png")
    return [write(directory / path, text) for path, text in ONE_SHIP[name].items()]


def read_csv(directory, lines, *images):
    for name in images or ["a.png"]:
        write_image(directory / name)
    return read_labels([directory], write(directory / "boxes.csv", HEADER + lines))


@pytest.mark.parametrize("name", ONE_SHIP)
def test_each_format_is_detected_and_gives_the_same_box_with_a_bom(tmp_path, name):
    files = write_dataset(tmp_path, name)
    for file in files:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    write(tmp_path / "readme.txt", "(1,1),(2,2),1")
    write(tmp_path / "__MACOSX/a.xml", "<annotation>")
    write(tmp_path / "workspace/tiles/v1/manifest.json", {"format": 1, "needs_fsodkit": "0.1.0"})
    write(tmp_path / "workspace/tiles/v1/annotations.json", coco())
    data = read_labels([tmp_path])
    assert (data.format, rows(data), data.warning_counts) == (name, [("a", "ship", [10, 20, 30, 60])], {})
    assert set(data.files) == set(files)


def test_two_formats_in_one_directory_require_a_selection(tmp_path):
    write_dataset(tmp_path, "csv")
    write(tmp_path / "a.xml", voc(("plane", (1, 1, 5, 5))))
    with pytest.raises(InputError, match=r"csv \(boxes.csv\), voc \(a.xml\).*--label-format"):
        read_labels([tmp_path])
    assert rows(read_labels([tmp_path], label_format="voc")) == [("a", "plane", [0, 0, 5, 5])]


def test_invalid_file_among_valid_ones_is_rejected_not_skipped(tmp_path):
    write_dataset(tmp_path, "nwpu")
    write(tmp_path / "ground truth/b.txt", "\n(1,2),(3,4),11\n")
    with pytest.raises(InputError, match=r"b.txt, line 2: .*from 1 to 10"):
        read_labels([tmp_path])


def test_an_empty_label_file_is_a_negative_and_no_file_is_unlabelled(tmp_path):
    write_dataset(tmp_path, "dota")
    write(tmp_path / "labelTxt/test.txt", "")
    write_image(tmp_path / "images/test.png")
    write_image(tmp_path / "images/unknown.png")
    data = read_labels([tmp_path])
    assert [image.id for image in data.dataset.images] == ["a", "test"]
    assert data.warning_counts == {"images with no labels, left out": 1}
    assert len(read_labels([tmp_path], unlabelled="background").dataset.images) == 3


def test_image_and_class_order_do_not_depend_on_what_is_labelled(tmp_path):
    first = read_csv(tmp_path, "c.png,1,1,9,9,ship\nb.png,1,1,9,9,Plane\n", "a.png", "b.png", "c.png").dataset
    second = read_csv(tmp_path, "a.png,1,1,9,9,Plane\na.png,2,2,9,9,ship\n").dataset
    assert (first.images, first.classes) == (second.images, second.classes)
    assert first.classes == ("Plane", "ship")


def test_class_names_match_regardless_of_case_and_separators(tmp_path):
    data = read_csv(tmp_path, "a,1,1,9,9,storage-tank\na,1,1,9,9,Storage_Tank\na.png,1,1,9,9,storage tank\n")
    assert (data.dataset.classes, data.dataset.instances.labels.tolist()) == (("Storage_Tank",), [0, 0, 0])


def test_images_with_the_same_name_are_distinguished_by_directory(tmp_path):
    lines = "C:\\data\\south\\a.png,2,2,9,9,y\nnorth/a.png,1,1,9,9,x\nwest/a.png,3,3,9,9,z\n"
    write_image(tmp_path / "north/a.png")
    labels = write(tmp_path / "boxes.csv", HEADER + lines)
    data = read_labels([tmp_path / "north"], labels)
    assert rows(data) == [("a", "x", [1, 1, 9, 9])]
    assert data.warning_counts["labels dropped because their image is missing"] == 2
    write_image(tmp_path / "south/a.png")
    with pytest.raises(InputError, match=r"'a.png' could be any of .*north.*south"):
        read_csv(tmp_path, lines.replace("west/", ""), "south/a.png")
    data = read_csv(tmp_path, lines, "south/a.png")
    assert rows(data) == [("north_a", "x", [1, 1, 9, 9]), ("south_a", "y", [2, 2, 9, 9])]


def test_image_labelled_by_two_files_is_rejected(tmp_path):
    write_dataset(tmp_path, "coco")
    write(tmp_path / "annotations/again.json", coco({"bbox": [1, 1, 5, 5]}))
    with pytest.raises(InputError, match=r"a.png is labelled twice"):
        read_labels([tmp_path])


def test_labels_for_other_images_are_rejected(tmp_path):
    with pytest.raises(InputError, match="it is for 'other', and the images are 'a'"):
        read_csv(tmp_path, "other.png,1,1,9,9,ship\n")


def test_zero_height_boxes_are_dropped_and_counted_also_after_clipping(tmp_path, caplog):
    data = read_csv(tmp_path, "a,1,5,9,5,ship\na,1,80,9,90,ship\na,1,1,9,9,ship\n")
    assert (rows(data), data.dataset.instances.ids.tolist()) == ([("a", "ship", [1, 1, 9, 9])], [1])
    assert data.warning_counts == {
        "labels dropped for having no width or height": 1,
        "labels dropped for lying outside the image": 1,
    }
    assert "no width or height: 1 (boxes.csv, line 2)" in caplog.text


def test_out_of_image_boxes_are_clipped_and_reversed_ones_repaired(tmp_path):
    data = read_csv(tmp_path, "a,-5,70,10,95,ship\na,9,9,1,1,ship\n")
    assert [box for *_, box in rows(data)] == [[0, 70, 10, 80], [1, 1, 9, 9]]
    assert data.dataset.instances.areas.tolist() == [100, 64]
    assert data.warning_counts == {
        "labels clipped to the image": 1,
        "labels repaired by swapping their corners": 1,
    }


@pytest.mark.parametrize("box", ["500010,4000000,500020,4000010", "0.1,0.2,0.3,0.4"])
def test_map_units_or_fractions_in_pixel_columns_fail_with_both_extents(tmp_path, box):
    x0, _, x1, _ = box.split(",")
    with pytest.raises(InputError, match=f"span x {x0} to {x1}, .* spans x 0 to 100, y 0 to 80"):
        read_csv(tmp_path, f"a,{box},ship\n")


def test_labels_drawn_after_exif_rotation_are_rejected(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 80)).save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path / "a.xml", voc(("ship", (1, 1, 9, 9)), size=(80, 100)))
    with pytest.raises(InputError, match=r"declares 80 × 100 px .* has 100 × 80.*EXIF"):
        read_labels([tmp_path])
    assert rows(read_layout(discover_layout([tmp_path]), check_sizes=False)) == [("a", "ship", [0, 0, 9, 9])]


@pytest.mark.parametrize(
    ("name", "limit"), [("a.xml", 100), ("a.csv", 500), ("a.json", 2000), ("a.gpkg", 2000)]
)
def test_oversized_label_file_is_rejected_before_reading(tmp_path, name, limit):
    os.truncate(write(tmp_path / name, ""), limit * 10**6 + 1)
    with pytest.raises(InputError, match=f"limit of {limit:,} MB"):
        read_labels([write_image(tmp_path / "a.png")], tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_file_is_rejected_by_name(tmp_path, encoding):
    (tmp_path / "a.csv").write_text(HEADER + "a,1,1,9,9,chêne\n", encoding)
    with pytest.raises(InputError, match=r"a.csv is not UTF-8"):
        read_labels((), tmp_path / "a.csv")
