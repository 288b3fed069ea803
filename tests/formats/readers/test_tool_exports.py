"""The exports of annotation tools. Every image is 100 × 80 px."""

import base64
import io
import json
import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_labels
from fsodkit.formats.readers.data_yaml import read_split_images
from fsodkit.stages.prepare_splits import prepare_splits
from fsodkit.structures.shapely_conversion import convert_to_shapely
from tests.label_files import coco, rows, voc, write, write_image

# A 50 × 10 box centred on (50, 40), rotated clockwise by 30°.
ROTATED_BOX = [25.85, 23.17, 74.15, 56.83]
CORNERS = [(30.849, 23.17), (74.151, 48.17), (69.151, 56.83), (25.849, 31.83)]
FLAT_CORNERS = [value for corner in CORNERS for value in corner]
RADIANS = math.radians(30)
ROTATION_ATTRIBUTE = (
    "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
)


def build_xml(geometry):
    return f"<annotation><object><name>ship</name>{geometry}</object></annotation>"


def build_cvat(elements):
    labels = "<meta><job><labels><label><name>ship</name></label></labels></job></meta>"
    image = f'<image id="0" name="a.png" width="100" height="80">{elements}</image>'
    return f'<?xml version="1.0"?>\n<annotations><version>1.1</version>{labels}{image}</annotations>'


def build_labelme(*shapes):
    keys = "shape_type", "points", "group_id", "mask"
    items = [{"label": "ship"} | dict(zip(keys, shape, strict=False)) for shape in shapes]
    return {"shapes": items, "imagePath": "..\\images\\a.png", "imageWidth": 100, "imageHeight": 80}


def build_task(*values, image="/data/upload/3/4e5f6a7b-a.png"):
    size = {"original_width": 100, "original_height": 80}
    results = [{"id": "r", "from_name": "label", "value": value} | size for value in values]
    return {"id": 1, "annotations": [{"result": results}], "data": {"image": image}}


def read_export(directory, name, content):
    """Read the export as a directory and as a file, which must agree."""
    image = write_image(directory / "images/a.png")
    file = write(directory / name, content)
    data = read_labels([directory])
    assert rows(read_labels([image], file)) == rows(data)
    return data


def list_boxes(data):
    return [box for *_, box in rows(data)]


STUDIO_REGION = {"x": 30.849, "y": 23.17 / 0.8, "width": 50, "height": 12.5, "rotation": 30}
MIN_REGION = STUDIO_REGION | {"rectanglelabels": ["ship"], "original_width": 100, "original_height": 80}
DIOR_CORNERS = zip(("left_top", "right_top", "right_bottom", "left_bottom"), CORNERS, strict=True)
ROTATED_EXPORTS = {
    "cvat-coco": (
        "l.json",
        coco({"bbox": [25, 35, 50, 10], "segmentation": [], "attributes": {"rotation": 30}}),
    ),
    "cvat-voc": ("a.xml", voc(("ship", (25, 35, 75, 45), ROTATION_ATTRIBUTE))),
    "cvat-xml": (
        "l.xml",
        build_cvat('<box label="ship" xtl="25" ytl="35" xbr="75" ybr="45" rotation="30"/>'),
    ),
    "detectron2": ("l.json", coco({"bbox": [50, 40, 50, 10, -30]})),
    "coco-radians": ("l.json", coco({"bbox": [50, 40, 50, 10, RADIANS - math.pi]})),
    "coco-angle": ("l.json", coco({"bbox": [25, 35, 50, 10], "angle": 30})),
    "coco-rbbox": ("l.json", coco({"bbox": [25.85, 23.17, 48.3, 33.66], "rbbox": [50, 40, 50, 10, 30]})),
    "coco-rbbox-radians": (
        "l.json",
        coco({"rbbox": [50, 40, 50, 10, RADIANS], "segmentation": [[25, 23, 75, 23, 75, 57, 25, 57]]}),
    ),
    "coco-rbbox-corners": ("l.json", coco({"bbox": [25, 35, 50, 10], "rbbox": FLAT_CORNERS})),
    "coco-rbbox-segmentation": (
        "l.json",
        coco({"bbox": [25, 35, 50, 10], "rbbox": [50, 40, 50, 10, -30], "segmentation": [FLAT_CORNERS]}),
    ),
    "coco-corners": ("l.json", coco({"bbox": FLAT_CORNERS})),
    "coco-segmentation": ("l.json", coco({"bbox": [25, 35, 50, 10, 0.5], "segmentation": [FLAT_CORNERS]})),
    "rolabelimg": (
        "a.xml",
        build_xml(f"<robndbox><cx>50</cx><cy>40</cy><w>50</w><h>10</h><angle>{RADIANS}</angle></robndbox>"),
    ),
    "dior": (
        "a.xml",
        build_xml(
            f"<robndbox>{''.join(f'<x_{n}>{x}</x_{n}><y_{n}>{y}</y_{n}>' for n, (x, y) in DIOR_CORNERS)}"
            "</robndbox><angle>30</angle>"
        ),
    ),
    "roboflow-voc": (
        "a.xml",
        build_xml(
            f"<polygon>{''.join(f'<x{n}>{x}</x{n}><y{n}>{y}</y{n}>' for n, (x, y) in enumerate(CORNERS, 1))}"
            "</polygon>"
        ),
    ),
    "fair1m": (
        "labelXml/a.xml",
        "<annotation><objects><object><coordinate>pixel</coordinate><possibleresult><name>ship</name>"
        f"</possibleresult><points>{''.join(f'<point>{x},{y}</point>' for x, y in CORNERS)}</points>"
        "</object></objects></annotation>",
    ),
    "labelme": ("a.json", build_labelme(("rotation", CORNERS))),
    "label-studio": ("l.json", [build_task(STUDIO_REGION | {"rectanglelabels": ["ship"]})]),
    "label-studio-separate-labels": (
        "l.json",
        [build_task(STUDIO_REGION, STUDIO_REGION | {"labels": ["ship"]})],
    ),
    "label-studio-min": (
        "l.json",
        [{"image": "/data/local-files/?d=images%2Fa.png", "label": [MIN_REGION]}],
    ),
    "label-studio-csv": (
        "l.csv",
        'annotation_id,id,image,label,lead_time\n1,1,a.png,"{}",2.5\n'.format(
            json.dumps([MIN_REGION]).replace('"', '""')
        ),
    ),
    "yolo-degrees": ("labels/a.txt", "0 0.5 0.5 0.5 0.125 30"),
    "yolo-radians": ("labels/a.txt", f"0 0.5 0.5 0.5 0.125 {RADIANS + math.pi}"),
    "yolo-under-one-radian": ("labels/a.txt", "0 0.5 0.5 0.5 0.125 0.5236"),
    "yolo-obb": ("labels/a.txt", "0 " + " ".join(f"{x / 100} {y / 80}" for x, y in CORNERS)),
}


@pytest.mark.parametrize("export", ROTATED_EXPORTS)
def test_rotated_box_is_the_same_in_every_format(tmp_path, export):
    write(tmp_path / "classes.txt", "ship\n")
    data = read_export(tmp_path, *ROTATED_EXPORTS[export])
    assert rows(data) == [("a", "ship", ROTATED_BOX)]
    vertices = sorted(set(convert_to_shapely(data.dataset.instances)[0].exterior.coords))
    assert vertices == [pytest.approx(corner, abs=0.01) for corner in sorted(CORNERS)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/a.txt", "0 .5 .5 .2 .2 37", "line 1: the sixth column, 37, .* an angle or a track id"),
        ("l.json", coco({"bbox": [1, 1, 9, 9, 0.9]}), "could be a score or an angle"),
        ("l.json", coco({"bbox": [1, 1, 9, 9], "rbbox": [5, 5, 9]}), "rbbox must be .centre x"),
        ("a.xml", "<annotation><item><bndbox/></item></annotation>", "<bndbox> outside any <object>"),
        ("a.xml", build_xml("<coordinate>geodegree</coordinate>"), "object 1: expected <coordinate>pixel"),
        ("l.xml", build_cvat('<box label="ship" xtl="1"/>'), "shape 1 of a.png: 'ytl' is missing"),
        ("a.json", build_labelme(("polygon", [[1, "x"]])), "shape 1: 'x' is not a finite number"),
        ("l.json", [build_task({"x": 1, "height": 1})], "task 1: 'y' is missing"),
    ],
)
def test_uninterpretable_object_is_an_error(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_export(tmp_path, name, content)


def test_cvat_shapes(tmp_path):
    elements = (
        '<ellipse label="ship" cx="50" cy="40" rx="20" ry="10" rotation="90"/>'
        '<mask label="ship" rle="1, 2, 1, 2" left="10" top="20" width="3" height="2"/>'
        '<polygon label="ship" points="0,0;4,0;4,4" group_id="1"/>'
        '<polygon label="ship" points="6,0;9,0;9,5" group_id="1"/>'
        '<polyline label="ship" points="0,0;4,4"/>'
    )
    data = read_export(tmp_path, "annotations.xml", build_cvat(elements))
    assert list_boxes(data) == [[40, 20, 60, 60], [11, 20, 13, 22], [0, 0, 9, 5]]
    assert data.warning_counts["annotations dropped because their type, 'polyline', gives no box"] == 1


def test_cvat_score_attribute(tmp_path):
    box = '<box label="ship" xtl="1" ytl="2" xbr="3" ybr="4"><attribute name="score">0.25</attribute></box>'
    assert read_export(tmp_path, "annotations.xml", build_cvat(box)).dataset.instances.scores.tolist() == [
        0.25
    ]


def test_cvat_video_tracks(tmp_path):
    boxes = "".join(f'<box frame="{n}" outside="{n}" xtl="1" ytl="2" xbr="3" ybr="4"/>' for n in (0, 1))
    write(
        tmp_path / "annotations.xml", f'<annotations><track id="0" label="car">{boxes}</track></annotations>'
    )
    write_image(tmp_path / "images/frame_000000.PNG")
    write_image(tmp_path / "images/frame_000001.PNG")
    assert rows(read_labels([tmp_path])) == [("frame_000000", "car", [1, 2, 3, 4])]


def test_cvat_voc_masks_are_not_images(tmp_path):
    write_image(tmp_path / "SegmentationClass/a.png")
    write(tmp_path / "labelmap.txt", "ship:1,2,3::")
    write(tmp_path / "ImageSets/Main/default.txt", "a")
    data = read_export(tmp_path, "Annotations/a.xml", voc(("ship", (1, 1, 9, 9))))
    assert (rows(data), data.warning_counts) == ([("a", "ship", [0, 0, 9, 9])], {})


def test_cvat_yolo_export(tmp_path):
    write_image(tmp_path / "obj_train_data/site/day/a.png")
    write(tmp_path / "obj_train_data/site/day/a.txt", "1 0.2 0.5 0.2 0.5")
    write(tmp_path / "obj.names", "plane\nship\n")
    write(tmp_path / "train.txt", "data/obj_train_data/site/day/a.png")
    assert rows(read_labels([tmp_path])) == [("a", "ship", [10, 20, 30, 60])]


def test_labelme_shapes(tmp_path):
    png = io.BytesIO()
    Image.new("L", (3, 2), 1).save(png, "PNG")
    document = build_labelme(
        ("rectangle", [[30, 22], [10, 10]]),
        ("Circle", [[50, 40], [53, 44]]),
        ("mask", [[5, 6], [7, 7]], None, base64.b64encode(png.getvalue()).decode()),
        ("polygon", [[0, 0], [4, 0], [4, 4]], 0),
        ("polygon", [[6, 0], [9, 0], [9, 5]], 0),
        ("point", [[1, 1]]),
    )
    data = read_export(tmp_path, "labels/renamed.json", document)
    assert list_boxes(data) == [[10, 10, 30, 22], [45, 35, 55, 45], [5, 6, 8, 8], [0, 0, 9, 5]]
    assert data.warning_counts["annotations dropped because their type, 'point', gives no box"] == 1


def encode_brush(*runs):
    bits = f"{4 * 100 * 80:032b}{7:05b}" + "1111" * 4
    bits += "".join(f"100{4 * pixel_count - 1:016b}{value:08b}" for pixel_count, value in runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_label_studio_shapes(tmp_path):
    task = build_task(
        {"points": [[10, 25], [30, 25], [30, 50]], "polygonlabels": ["ship"]},
        {"x": 50, "y": 50, "radiusX": 20, "radiusY": 10, "ellipselabels": ["ship"]},
        {"rle": encode_brush((205, 0), (3, 255), (7792, 0)), "brushlabels": ["ship"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["bow"]},
    )
    outdated = build_task({"points": [[1, 1], [9, 1], [9, 9]], "polygonlabels": ["ship"]})["annotations"]
    task["annotations"] = [*outdated, *task["annotations"], {"was_cancelled": True, "result": []}]
    write_image(tmp_path / "images/b.png")
    unlabelled = {"id": 2, "annotations": [], "data": {"image": "b.png"}}
    data = read_export(tmp_path, "project-1.json", [task, unlabelled])
    assert list_boxes(data) == [[10, 20, 30, 40], [30, 32, 70, 48], [5, 2, 8, 3]]
    assert (len(data.dataset.images), list(data.warning_counts.values())) == (1, [1, 1, 1])


def test_label_studio_yolo_export(tmp_path):
    for image, label in (("côte", "c%C3%B4te"), ("south", "4e5f6a7b-south")):
        write_image(tmp_path / f"images/{image}.png")
        write(tmp_path / f"labels/{label}.txt", "0 0.2 0.5 0.2 0.5")
    write(tmp_path / "classes.txt", "ship\n")
    write(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "ship"}], "info": {}})
    data = read_labels([tmp_path])
    assert (rows(data), data.warning_counts) == (
        [(name, "ship", [10, 20, 30, 60]) for name in ("côte", "south")],
        {},
    )


def test_roboflow_coco_export(tmp_path):
    write(tmp_path / "README.roboflow.txt", "0 1 2 3 4")
    for index, split in enumerate(("train", "valid")):
        write_image(tmp_path / f"{split}/a.png")
        document = coco({"bbox": [index, 1, 2, 2]})
        document["categories"] = [
            {"id": 0, "name": "boats", "supercategory": "none"},
            {"id": 1, "name": "ship", "supercategory": "boats"},
        ]
        write(tmp_path / f"{split}/_annotations.coco.json", document)
    data = read_labels([tmp_path])
    assert rows(data) == [("train_a", "ship", [0, 1, 2, 3]), ("valid_a", "ship", [1, 1, 3, 3])]
    assert data.dataset.classes == ("ship",)


@pytest.mark.parametrize(
    ("columns", "score", "description"),
    [
        ("0.15 0.4 2 0.25 0.6 1", 1, ""),
        ("0.15 0.4 2 0 0 0 0.25 0.6 2", 1, ""),
        ("0.15 0.4 0.25 0.6", 1, "kpt_shape: [2, 2]"),
        ("0.15 0.4 0.9 0.25 0.6 0.8 0.75", 0.75, "kpt_shape: [2, 3]"),
        ("0.75 1", 0.75, ""),
        ("0.75 37", 0.75, ""),
    ],
)
def test_yolo_pose_and_tracker_rows_are_boxes(tmp_path, columns, score, description):
    write(tmp_path / "data.yaml", f"names: [ship]\n{description}")
    data = read_export(tmp_path, "labels/a.txt", f"0 0.2 0.5 0.2 0.5 {columns}")
    assert (list_boxes(data), data.dataset.instances.scores.tolist()) == ([[10, 20, 30, 60]], [score])
    assert list(data.warning_counts.values()) == [1]


def test_yolo_pose_without_kpt_shape_or_visibility(tmp_path):
    data = read_export(tmp_path, "labels/a.txt", "0 0.7 0.5 0.2 0.25 0.65 0.4 0.75 0.6")
    assert list_boxes(data) == [[60, 30, 80, 50]]


def test_yolo_consecutive_sixth_column_is_a_track_id(tmp_path):
    data = read_export(tmp_path, "labels/a.txt", "".join(f"0 0.2 0.5 0.2 0.5 {n}\n" for n in (1, 2, 3)))
    assert (list_boxes(data), data.dataset.instances.scores.tolist()) == ([[10, 20, 30, 60]] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("column", "is_score", "warning"),
    [
        ([0.41, 0, 0.63], False, "read as radians"),
        ([0, 0, 0], False, ""),
        ([0.93, 0.63, 0.41], True, ""),
        ([0, 0.01, 0.63], True, ""),
        ([0.63, 0.41, 0.93], True, "not as an angle under 1 radian"),
    ],
)
def test_yolo_sixth_column_under_one_is_a_score_or_an_angle(tmp_path, column, is_score, warning):
    write(tmp_path / "classes.txt", "ship\n")
    lines = [f"0 {x} 0.5 0.2 0.25 {value}\n" for x, value in zip((0.2, 0.5, 0.8), column, strict=True)]
    data = read_export(tmp_path, "labels/a.txt", "".join(lines))
    assert data.dataset.instances.scores.tolist() == (column if is_score else [1, 1, 1])
    expected_widths = [20 if is_score else 20 * (math.cos(value) + math.sin(value)) for value in column]
    assert [box[2] - box[0] for box in list_boxes(data)] == pytest.approx(expected_widths, abs=0.02)
    assert [warning in reason for reason in data.warning_counts] == ([True] if warning else [])


def test_blank_line_among_yolo_names_keeps_its_index_if_the_labels_need_it(tmp_path):
    write(tmp_path / "classes.txt", "plane\n\nship\ntank\n")
    data = read_export(tmp_path, "labels/a.txt", "2 .5 .5 .1 .1\n3 .5 .5 .1 .1")
    assert [name for _, name, _ in rows(data)] == ["ship", "tank"]
    with pytest.raises(InputError, match="line 2 is blank, so class 2 is either 'ship' or 'tank'"):
        read_export(tmp_path, "labels/a.txt", "2 .5 .5 .1 .1")


@pytest.mark.parametrize(
    "entries",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /content/old\ntrain: [train/images]\nval: valid\ntest:",
        "train: C:\\old\\train\\images\nval: list.txt",
    ],
)
def test_data_yaml_is_a_source(tmp_path, entries):
    for split, name in (("train", "a"), ("valid", "b"), ("unlisted", "c")):
        write_image(tmp_path / f"{split}/images/{name}.png")
        write(tmp_path / f"{split}/labels/{name}.txt", "0 0.2 0.5 0.2 0.5")
    write(tmp_path / "list.txt", "data/valid/images/b.png\n")
    write(tmp_path / "classes.txt", "outdated\n")
    file = write(tmp_path / "ships.yaml", f"{entries}\nnames: [ship]")
    assert read_split_images(file) == {
        "train": [str(tmp_path / "train/images/a.png")],
        "val": [str(tmp_path / "valid/images/b.png")],
    }
    assert rows(read_labels([file])) == [(name, "ship", [10, 20, 30, 60]) for name in "ab"]
    assert discover_layout([tmp_path]).data_yaml == file


def test_prepare_splits_reads_an_export_directory(tmp_path):
    for index in range(4):
        Image.new("RGB", (100, 80), index).save(write_image(tmp_path / f"export/{index}.png"))
        write(tmp_path / f"export/{index}.json", build_labelme(("rectangle", [[1, 1], [9, 9]])))
    summary = prepare_splits(tmp_path / "export", workspace=tmp_path / "workspace").manifest.summary
    assert (summary["format"], sum(summary["objects"].values())) == ("labelme", 4)


def list_slots(node):
    """Return (container, key) for every value in a parsed JSON document."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in [(node, key), *list_slots(node[key])]]


@given(
    st.sampled_from([export for export in ROTATED_EXPORTS.values() if export[0].endswith(".json")]),
    st.sampled_from([None, "", "x", 0, -1, 1e300, [], [1], [[1]], {}, {"a": 1}]),
    st.data(),
)
def test_malformed_json_raises_only_input_error(tmp_path_factory, export, value, data):
    name = export[0]
    document = json.loads(json.dumps(export[1]))
    container, key = data.draw(st.sampled_from(list_slots(document)))
    container[key] = value
    with suppress(InputError):
        boxes = list_boxes(read_export(tmp_path_factory.mktemp("export"), name, document))
        assert all(0 <= x0 <= x1 <= 100 and 0 <= y0 <= y1 <= 80 for x0, y0, x1, y1 in boxes)
