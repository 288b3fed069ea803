from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.formats.readers.segmentation import decode_segmentation
from fsodkit.formats.writers.tables import read_coco_ids
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances, Origin
from fsodkit.structures.shapely_conversion import convert_to_shapely
from tests.label_files import coco, rows, write, write_image


def read(directory, document):
    return read_labels([write_image(directory / "a.png")], write(directory / "labels.json", document))


def test_annotation_id_zero_is_renumbered_from_one(tmp_path):
    data = read(tmp_path, coco({"id": 0, "bbox": [1, 2, 3, 4]}, {"id": 0, "bbox": [5, 6, 7, 8]}))
    assert data.dataset.instances.ids.tolist() == [1, 2]
    assert data.dataset.instances.boxes.tolist() == [[1, 2, 4, 6], [5, 6, 12, 14]]


def test_string_image_ids_map_to_indices_and_are_preserved(tmp_path):
    images = [
        {"id": "x-9", "file_name": "b.png", "width": 50, "height": 40},
        {"id": "7", "file_name": "a.png"},
    ]
    document = coco(
        {"image_id": "x-9", "bbox": [1, 1, 2, 2]}, {"image_id": 7, "bbox": [3, 3, 2, 2]}, images=images
    )
    data = read_labels((), write(tmp_path / "labels.json", document))
    assert (data.image_ids, data.dataset.instances.image_indices.tolist()) == (("7", "x-9"), [0, 1])
    assert [(image.id, image.width) for image in data.dataset.images] == [("a", 0), ("b", 50)]


def test_category_ids_from_zero_with_gaps_keep_every_declared_class(tmp_path):
    categories = [(17, "plane"), (0, "ship"), (5, "unused")]
    data = read(tmp_path, coco({"category_id": 17, "bbox": [1, 1, 2, 2]}, categories=categories))
    assert (data.dataset.classes, data.category_ids) == (("ship", "unused", "plane"), {0: 0, 5: 1, 17: 2})
    assert rows(data) == [("a", "plane", [1, 1, 3, 3])]


def test_splits_with_different_category_ids_are_matched_by_name(tmp_path):
    box = {"bbox": [1, 1, 2, 2]}
    write_image(tmp_path / "train/images/a.png", 30, 20)
    write_image(tmp_path / "val/images/b.png")
    train = coco(box, categories=[(1, "storage_tank"), (2, "Small_Vehicle")])
    val = coco(
        box, images=[{"id": 1, "file_name": "b.png"}], categories=[(1, "small vehicle"), (2, "storage_tank")]
    )
    write(tmp_path / "train/Annotations/iSAID_train.json", coco())
    write(tmp_path / "train/Annotations/iSAID_train_20190823_114751.json", train)
    write(tmp_path / "val/Annotations/iSAID_val.json", val)
    data = read_labels([tmp_path])
    assert [row[:2] for row in rows(data)] == [("a", "storage_tank"), ("b", "Small_Vehicle")]
    assert (data.dataset.images[0].width, data.dataset.images[0].height) == (30, 20)


def test_a_self_intersecting_polygon_is_repaired_and_its_id_reported(tmp_path, caplog):
    data = read(tmp_path, coco({"id": 41, "segmentation": [[0, 0, 10, 10, 10, 0, 0, 10]]}))
    assert rows(data) == [("a", "ship", [0, 0, 10, 10])]
    assert (convert_to_shapely(data.dataset.instances)[0].is_valid, data.dataset.instances.areas[0]) == (
        True,
        50,
    )
    assert "cross themselves: 1 (labels.json, annotation 41)" in caplog.text


def test_clipped_instance_gets_the_box_of_its_clipped_polygon(tmp_path):
    data = read(
        tmp_path, coco({"bbox": [90, 0, 20, 40], "segmentation": [[90, 0, 110, 0, 110, 40]], "area": 400})
    )
    assert (rows(data), data.dataset.instances.areas[0]) == ([("a", "ship", [90, 0, 100, 20])], 100)


def test_rle_masks_and_crowds(tmp_path):
    pixels = np.zeros((80, 100), np.uint8, order="F")
    pixels[10:20, 30:35] = pixels[10:12, 50:55] = 1
    compressed = {"size": [80, 100], "counts": mask.encode(pixels)["counts"].decode()}
    runs = {"size": [80, 100], "counts": [81, 3, 7916]}
    data = read(tmp_path, coco({"segmentation": compressed}, {"segmentation": runs, "iscrowd": 1}))
    boxes = data.dataset.instances
    assert boxes.boxes.tolist() == [[30, 10, 55, 20], [1, 1, 2, 4]]
    assert (boxes.areas.tolist(), boxes.ignore.tolist()) == ([60, 3], [False, True])


@given(arrays(bool, (9, 7)), st.integers(1, 12))
def test_rle_polygons_match_pycocotools(cells, scale):
    pixels = np.kron(cells, np.ones((scale, scale), np.uint8))
    rle = mask.encode(np.asfortranarray(pixels))
    polygon = decode_segmentation({"size": rle["size"], "counts": rle["counts"].decode()})
    ys, xs = np.indices(pixels.shape) + 0.5
    assert (shapely.contains_xy(polygon, xs, ys) == pixels).all()


@pytest.mark.parametrize(
    "segmentation",
    [[[1, 2, 3, 4, 5, 6, 7]], {"size": [80, 100], "counts": [5, 2**32]}, {"size": [80, 100], "counts": "~~"}],
)
def test_invalid_segmentation_keeps_its_box(tmp_path, segmentation):
    data = read(tmp_path, coco({"bbox": [1, 1, 2, 2], "segmentation": segmentation}))
    assert (rows(data), data.warning_counts) == (
        [("a", "ship", [1, 1, 3, 3])],
        {"outlines ignored as unreadable": 1},
    )


def test_results_list_keeps_ids_scores_and_out_of_bounds_boxes(tmp_path):
    results = [{"image_id": 42, "category_id": 18, "bbox": [-1, 2, 3, 4], "score": 0.25}]
    data = read_labels((), write(tmp_path / "found.json", results))
    assert (rows(data), data.dataset.instances.scores.tolist()) == ([("42", "18", [-1, 2, 2, 6])], [0.25])
    assert (data.image_ids, data.category_ids) == ((42,), {18: 0})
    assert rows(read_labels((), write(tmp_path / "none.json", []))) == []


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco({"bbox": [1, 1, 2, 2], "image_id": 5}), r"annotations\[0\]: image_id 5 is not among"),
        (coco({"bbox": [1, 1, 2, 2], "category_id": 5}), "category_id 5 is not among"),
        (coco({"bbox": [1, 1, 2]}), "bbox must be"),
        (coco({"bbox": [1, None, 2, 2]}), "None is not a finite number"),
        (coco({}), "'bbox' is missing"),
        (coco(categories=[(1, "a"), (1, "b")]), r"categories\[1\]: two categories have the id 1"),
        (coco(images=[{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]), "two images have the id"),
        ('{"images": [', "not valid JSON.*line 1"),
        ({"items": []}, "no 'images' list"),
    ],
)
def test_errors_report_the_source_location(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, document)


def read_ids(directory, names, paths):
    """Read the ids from a COCO file of test images, which has no annotations."""
    document = coco(images=[{"id": id, "file_name": name} for id, name in enumerate(names, 5)])
    del document["annotations"]
    requested = Dataset(tuple(Image(path, path, 9, 9) for path in paths), ("Ship",), Instances.from_boxes())
    return read_coco_ids(write(directory / "info.json", document), requested)


def test_a_file_with_no_annotations_gives_ids_but_not_labels(tmp_path):
    assert read_ids(tmp_path, ["b.png", "a.png"], ["/d/a.png"]) == ({"/d/a.png": 6}, {"Ship": 1})
    with pytest.raises(InputError, match="'annotations' is missing"):
        read_labels([write_image(tmp_path / "a.png")], tmp_path / "info.json")


def test_images_with_the_same_name_never_share_an_id(tmp_path):
    paths = ["/d/north/a.png", "/d/south/a.png"]
    assert read_ids(tmp_path, ["south/a.png", "north/a.png"], paths).images == {paths[0]: 6, paths[1]: 5}
    with pytest.raises(InputError, match="no id for '/d/south/a"):
        read_ids(tmp_path, ["north/a.png"], paths)
    with pytest.raises(InputError, match=r"could be either .*north.*south"):
        read_ids(tmp_path, ["a.png"], paths)


@pytest.mark.parametrize("row", [7, {}, {"image_id": [1], "category_id": 1}])
def test_invalid_results_row_is_reported_by_index(tmp_path, row):
    valid_row = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2]}
    with pytest.raises(InputError, match=r"annotations\[1\]"):
        read_labels((), write(tmp_path / "found.json", [valid_row, row, valid_row]))


def read_results(directory, *results):
    return read_labels(
        (), write(directory / "results.json", [{"bbox": [1, 1, 2, 2]} | result for result in results])
    )


def test_results_file_name_overrides_image_id(tmp_path):
    names = ["a:b.png", "north/1.png", "south/1.png"]
    data = read_results(tmp_path, *({"image_id": 1, "category_id": 1, "file_name": name} for name in names))
    assert [data.dataset.images[index].path for index in data.dataset.instances.image_indices] == names


def test_results_with_one_file_name_and_two_ids_are_distinct_images(tmp_path):
    data = read_results(
        tmp_path, *({"image_id": id, "category_id": 1, "file_name": "a.png"} for id in (1, 2))
    )
    assert [image.path for image in data.dataset.images] == ["1", "2"]


def test_images_with_the_same_file_name_are_distinct(tmp_path):
    images = [{"id": id, "file_name": "a.png"} for id in (1, 2)]
    data = read_labels(
        (), write(tmp_path / "l.json", coco({"image_id": 2, "bbox": [1, 1, 2, 2]}, images=images))
    )
    assert (data.image_ids, data.dataset.instances.image_indices.tolist()) == ((1, 2), [1])


@pytest.mark.parametrize("class_fields", [{"class": "ship"}, {"category_id": 3, "label": "ship"}])
def test_results_accept_common_field_names(tmp_path, class_fields):
    row = {"file_name": "a.png"} | class_fields
    data = read_results(
        tmp_path, row | {"confidence": 0.25, "source": "model"}, row | {"confidence": 1, "source": "example"}
    )
    boxes = data.dataset.instances
    assert (data.dataset.classes, boxes.scores.tolist()) == (("ship",), [0.25, 1])
    assert (boxes.origin == Origin.EXAMPLE).tolist() == [False, True]


def test_score_and_angle_are_read_from_attributes(tmp_path):
    item = {"bbox": [10, 12, 8, 4], "attributes": {"score": 0.25, "angle": 90}}
    instances = read(tmp_path, coco(item)).dataset.instances
    assert instances.scores.tolist() == [0.25]
    assert instances.boxes[0].tolist() == pytest.approx([12, 10, 16, 18])


def test_segmentation_of_a_rotated_box_gives_its_extent(tmp_path):
    item = {"bbox": [10, 12, 8, 4], "attributes": {"rotation": 30}, "segmentation": [[9, 9, 19, 9, 19, 20]]}
    assert read(tmp_path, coco(item)).dataset.instances.boxes.tolist() == [[9, 9, 19, 20]]


def test_ignore_is_difficult_not_a_crowd(tmp_path):
    boxes = read(tmp_path, coco({"bbox": [1, 1, 2, 2], "ignore": 1})).dataset.instances
    assert (boxes.difficult.tolist(), boxes.ignore.tolist()) == ([True], [False])


def evaluate_results(cli, results, ground_truth):
    files = write(Path("results.json"), results), write(Path("truth.json"), ground_truth)
    metrics = cli("evaluate", "--json", "--detections", str(files[0]), "--truth", str(files[1])).json[
        "metrics"
    ]
    return metrics["classes"]["ship"]["ap50"]


def test_ignored_object_counts_as_in_pycocotools(cli):
    ground_truth = coco({"bbox": [1, 1, 9, 9]}, {"bbox": [20, 20, 9, 9], "ignore": 1})
    results = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.9}]
    # Precision is 1 at the 51 of 101 recall thresholds up to 0.5.
    assert evaluate_results(cli, results, ground_truth) == pytest.approx(51 / 101, abs=1e-3)


def test_results_are_scored_against_the_image_that_they_name(cli):
    images = [{"id": 1, "file_name": "2.png"}, {"id": 2, "file_name": "1.png"}]
    results = [{"image_id": 2, "file_name": "2.png", "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.9}]
    assert evaluate_results(cli, results, coco({"bbox": [1, 1, 9, 9]}, images=images)) == pytest.approx(1)
