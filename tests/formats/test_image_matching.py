from pathlib import Path

import pytest

from fsodkit.errors import InputError
from fsodkit.formats import image_matching
from fsodkit.formats.image_matching import ImageMatcher
from fsodkit.structures.dataset import normalize_class_name
from tests.label_files import write

NAMES = ImageMatcher(["/d/17/4/9.png", "/d/17/5/9.png", "/d/18/5/9.png", "/d/17/5/9.tif"])


@pytest.mark.parametrize(
    ("name", "file", "image"),
    [
        ("4/9.png", "/labels.csv", 0),
        ("18/5/9.png", "/labels.csv", 2),
        ("17\\5\\9.tif", "/labels.csv", 3),
        ("18/5/9.jpg", "/labels.csv", 2),
        ("5/9.png", "/d/18/labels.csv", 2),
        ("elsewhere/9.png", "/d/17/4/labels.csv", 0),
    ],
)
def test_directories_disambiguate_images_with_the_same_name(name, file, image):
    assert NAMES.match(name, Path(file)).image_index == image


def test_ambiguous_name_error_lists_the_candidates():
    with pytest.raises(InputError, match=r"any of '/d/17/5/9\.png', '/d/18/5/9\.png'\."):
        NAMES.match("5/9.png", Path("/labels.csv"))


@pytest.mark.parametrize(
    ("name", "file", "image", "is_match"),
    [
        ("north/DJI_1.tif", "/p/labels.csv", "/p/south/DJI_1.tif", False),
        ("north/DJI_1.tif", "/p/labels.csv", "south/DJI_1.tif", False),
        ("/p/north/DJI_1.tif", "/p/labels.csv", "south/DJI_1.tif", False),
        ("D:\\survey\\north\\DJI_1.tif", "/p/labels.csv", "/p/survey/south/DJI_1.tif", False),
        ("north/images/a.tif", "/p/labels.csv", "/p/south/images/a.tif", False),
        ("north/day1/a.tif", "/p/labels.csv", "/p/south/day1/a.tif", False),
        ("/p/north/100MEDIA/a.tif", "/p/labels.csv", "/p/south/100MEDIA/a.tif", False),
        ("/data/north/a.tif", "/labels.csv", "/data/south/a.tif", False),
        ("/home/old/survey/a.tif", "/labels.csv", "/home/new/survey/a.tif", True),
        ("train/a.tif", "/p/labels.csv", "/p/images/val/a.tif", False),
        ("/p/labels/train/a", "/p/labels/train/a.txt", "/p/images/val/a.tif", False),
        ("valid/a.tif", "/p/labels.csv", "/p/images/val/a.tif", True),
        ("North/a.tif", "/p/labels.csv", "/p/north/images/a.tif", True),
        ("JPEGImages/a.tif", "/p/labels.csv", "/q/south/a.tif", True),
        ("C:\\Users\\me\\survey\\a.tif", "/p/labels.csv", "/q/south/a.tif", True),
        ("/old/north/a.tif", "/p/labels.csv", "/new/north/a.tif", True),
        ("/home/old/a.tif", "/home/new/labels.csv", "/home/new/a.tif", True),
        ("survey/images/a.tif", "/renamed/labels.csv", "/renamed/images/a.tif", True),
        ("../../label-studio/media/upload/3/a.tif", "/p/labels.json", "/q/south/a.tif", True),
        ("/p/export/a", "/p/export/a.xml", "/p/south/a.tif", True),
        ("images/3/4e5f6a7b-quay_west.png", "/p/labels.json", "/q/south/quay (west).png", True),
        ("c%C3%B4te.png", "/p/labels.json", "/p/côte.png", True),
        ("a.png", "/p/labels.json", "/p/4e5f6a7b-a.png", True),
        ("0a0b0c0d-a.png", "/p/labels.json", "/p/4e5f6a7b-a.png", False),
        ("20240131-a.png", "/p/labels.json", "/p/a.png", False),
    ],
)
def test_directory_and_upload_name_matching(name, file, image, is_match):
    assert ImageMatcher([image]).match_all([name], Path(file)) == [0 if is_match else -1]


def test_old_prefix_does_not_hide_a_directory_that_other_names_distinguish():
    images = ImageMatcher(["/new/south/1.tif", "/new/south/2.tif"])
    assert images.match_all(["/old/south/1.tif", "/old/north/2.tif"], Path("/labels.csv")) == [0, -1]


@pytest.mark.parametrize(("content", "expected"), [(b"copy", [0]), (b"other", [-1])])
def test_existing_named_file_matches_only_its_copy(tmp_path, content, expected):
    for directory, data in (("x/one", content), ("y/two", b"copy")):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.tif").write_bytes(data)
    images = ImageMatcher([str(tmp_path / "y/two/a.tif")])
    assert images.match_all([str(tmp_path / "x/one/a.tif")], tmp_path / "labels.csv") == expected


def test_label_file_with_its_own_image_matches_no_other(tmp_path):
    for directory in ("north", "south"):
        write(tmp_path / directory / "images/a.tif", directory)
    images = ImageMatcher([str(tmp_path / "south/images/a.tif")])
    assert images.match(str(tmp_path / "north/labels/a"), tmp_path / "north/labels/a.txt") is None


@pytest.mark.parametrize("pattern", ["{}/images/image.tif", "/d/{}/labels/image", "image.tif"])
def test_comparison_count_is_linear_in_images_with_the_same_name(monkeypatch, pattern):
    calls = []
    get_features = image_matching._get_features
    monkeypatch.setattr(image_matching, "_get_features", lambda *args: calls.append(1) or get_features(*args))
    images = ImageMatcher([f"/d/id{index}/images/image.tif" for index in range(500)])
    for index in range(500):
        assert (
            images.match(pattern.format(f"id{index}"), Path(f"/d/id{index}/image.json")).image_index == index
        )
    assert len(calls) < 20 * 500


def test_class_keys_keep_only_meaningful_separators():
    assert len({normalize_class_name(name) for name in ("1", "-1", "1-11", "11-1", "111", "A", "A-")}) == 7
    assert {normalize_class_name(name) for name in ("Storage_Tank", "storage-tank", "storage - tank")} == {
        "storagetank"
    }
    assert [normalize_class_name(name) for name in ("F-16", "1_11", "2-door")] == ["f16", "1-11", "2door"]
