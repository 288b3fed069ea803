"""The test set neither overlaps nor duplicates the training set."""

import shutil
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import Affine
from rasterio.warp import transform

from fsodkit.artifacts.schemas.splits import read_splits
from fsodkit.artifacts.store import Workspace
from fsodkit.data.leakage import SceneGraph, shares_content
from fsodkit.errors import InputError
from fsodkit.scenes.sources import find_scenes
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.stages import ttl
from fsodkit.stages.prepare_splits import prepare_splits
from tests.label_files import UTM, coco, voc, write

COPY_OPERATIONS = {
    "same.png": lambda image: image,
    "encoded.jpg": lambda image: image,
    "resized.png": lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 2)),
    "flipped.png": lambda image: image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated.jpg": lambda image: image.transpose(PIL.Image.Transpose.ROTATE_90),
}


def make_texture(seed, width=96, height=96):
    noise = np.random.default_rng(seed).integers(0, 256, (height // 3, width // 3, 3), np.uint8)
    return PIL.Image.fromarray(noise).resize((width, height), PIL.Image.Resampling.BICUBIC)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def save_geotiff(path, seed, x, y=5_000_000, crs=UTM, pixel_size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = Affine(pixel_size, 0, x, 0, -pixel_size, y)
    with rasterio.open(path, "w", "GTiff", 96, 96, 3, crs, affine, "uint8") as raster:
        raster.write(np.moveaxis(np.asarray(make_texture(seed)), -1, 0))
    return path


def write_labels(directory):
    paths = [path for path in directory.rglob("*") if path.suffix in (".png", ".jpg", ".tif", ".vrt")]
    rows = "".join(f"{path.relative_to(directory)},1,1,9,9,ship\n" for path in paths)
    write(directory / "boxes.csv", "image,xmin,ymin,xmax,ymax,label\n" + rows)


def read_subsets(artifact_path):
    images = read_splits(artifact_path).images
    return [{Path(image.path).stem for image in images if image.subset == name} for name in ("train", "test")]


def split_dataset(directory, test_list=None, **values):
    chosen = PrepareSplitsSettings(novel=("ship",), **values)
    workspace = directory.parent / "workspace"
    return read_subsets(
        prepare_splits(directory, test_list=test_list, settings=chosen, workspace=workspace).path
    )


def find_related(*paths):
    return SceneGraph.build(find_scenes(paths)).find_related({0})


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (("train/images", "valid/images", "test/images"), [{"s0"}, {"s2"}]),
        (("images/Train", "images/VAL", "images/train/more"), [{"s0", "s2"}, {"s1"}]),
        (("train2017", "train2017", "val2017"), [{"s0", "s1"}, {"s2"}]),
        (("JPEGImages-test", "JPEGImages-trainval", "JPEGImages-trainval"), [{"s1", "s2"}, {"s0"}]),
        (("north", "Test Set", "south"), [{"s0", "s2"}, {"s1"}]),
    ],
)
def test_split_directories_are_used(tmp_path, directories, expected):
    root = tmp_path / "test/data"
    for index, directory in enumerate(directories):
        save_image(root / directory / f"s{index}.png", make_texture(index))
    write_labels(root)
    assert split_dataset(root) == expected


@pytest.mark.parametrize("declaration", ["coco", "csv", "voc", "yaml"])
def test_split_files_are_used(tmp_path, declaration):
    root = tmp_path / "data"
    for index in range(4):
        save_image(root / f"images/s{index}.png", make_texture(index))
    for subset, names in {"train": ["s1"], "val": ["s0", "s2", "s3"]}.items():
        if declaration == "coco":
            images = [{"id": id, "file_name": f"{name}.png"} for id, name in enumerate(names, 1)]
            write(root / f"instances_{subset}.json", coco({"bbox": [1, 1, 8, 8]}, images=images))
        elif declaration == "csv":
            rows = "".join(f"{name},1,1,9,9,ship\n" for name in names)
            write(root / f"{subset}_labels.csv", "image,xmin,ymin,xmax,ymax,label\n" + rows)
        elif declaration == "voc":
            write(root / f"ImageSets/Main/{subset}.txt", "\n".join(names))
            for name in names:
                document = voc(("ship", (1, 1, 9, 9)), size=(96, 96), filename=f"{name}.png")
                write(root / f"Annotations/{name}.xml", document)
        else:
            write(root / "data.yaml", "train: [images/s1.png]\nval: val.txt\nnames: [ship]")
            write(root / "val.txt", "\n".join(f"images/{name}.png" for name in names))
            for name in names:
                write(root / f"labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    assert split_dataset(root) == [{"s1"}, {"s0", "s2", "s3"}]


def test_validation_subset_replaces_an_unlabelled_test_subset(tmp_path):
    root = tmp_path / "data"
    for index, subset in enumerate(("train", "val")):
        save_image(root / subset / f"s{index}.png", make_texture(index))
    write_labels(root)
    save_image(root / "test/s2.png", make_texture(2))
    assert split_dataset(root) == [{"s0"}, {"s1"}]


def test_each_test_directory_gives_its_own_split(tmp_path):
    root = tmp_path / "data"
    for index, directory in enumerate(("a/a", "a/b", "b")):
        save_image(root / directory / f"s{index}.png", make_texture(index))
    write_labels(root)
    assert split_dataset(root, root / "a/a") == [{"s1", "s2"}, {"s0"}]
    assert split_dataset(root, root / "a") == [{"s2"}, {"s0", "s1"}]


def test_augmentations_of_a_test_image_are_left_out(cli, tmp_path):
    names = ["train/a_png.rf.0a1b2c", "train/b_png.rf.1a1b2c", "valid/b_png.rf.2a1b2c"]
    for index, name in enumerate(names):
        save_image(tmp_path / f"data/{name}.png", make_texture(index))
    write_labels(tmp_path / "data")
    result = cli("prepare-splits", "data", "--novel", "ship")
    assert read_subsets(result.path) == [{"a_png.rf.0a1b2c"}, {"b_png.rf.2a1b2c"}]
    assert "left out of training: 1 (b_png.rf.1a1b2c)" in " ".join(result.stderr.split())
    config = write(tmp_path / "splits.toml", 'novel = ["ship"]')
    result = cli("prepare-splits", "data", "--config", config, "--set", "test_fraction=0")
    assert list(map(len, read_subsets(result.path))) == [3, 0]


@pytest.mark.parametrize("name", COPY_OPERATIONS)
def test_copies_share_content(tmp_path, name):
    original, other = (save_image(tmp_path / f"s{seed}.png", make_texture(seed)) for seed in range(2))
    copy = find_scenes(save_image(tmp_path / name, COPY_OPERATIONS[name](make_texture(0))))
    assert shares_content(copy, find_scenes(original))
    assert not shares_content(copy, find_scenes(other))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_crop_shares_content_with_its_scene(tmp_path, suffix):
    scene = make_texture(0, 300, 300)
    crop = save_image(tmp_path / f"crop.{suffix}", scene.crop((37, 101, 165, 229)))
    assert shares_content(find_scenes(crop), find_scenes(save_image(tmp_path / "scene.png", scene)))


def test_plain_scenes_are_related_only_to_their_links_and_copies(tmp_path):
    for index in range(12):
        image = PIL.Image.new("RGB", (96, 96), (70, 80, 60))
        image.paste((200, 200, 200), (5, 5, 40, 30))
        image.paste((200, 200, 200), (10 + 6 * index, 60, 18 + 6 * index, 68))
        save_image(tmp_path / f"s{index:02}.png", image)
    (tmp_path / "t.png").symlink_to(tmp_path / "s00.png")
    shutil.copy(tmp_path / "s00.png", tmp_path / "u.png")
    assert find_related(tmp_path) == {0, 12, 13}


def test_footprints_overlap_in_any_crs_but_not_when_abutting(tmp_path):
    (longitude,), (latitude,) = transform(UTM, "EPSG:4326", [500_050], [4_999_950])
    assert find_related(
        save_geotiff(tmp_path / "a.tif", 0, 500_000),
        save_geotiff(tmp_path / "abutting.tif", 1, 500_096),
        save_geotiff(tmp_path / "overlapping.tif", 2, 499_905),
        save_geotiff(tmp_path / "degrees.tif", 3, longitude, latitude, "EPSG:4326", 1e-5),
    ) == {0, 2, 3}


@pytest.mark.parametrize(("step", "expected"), [(90, {0, 1}), (96, {0}), (1, {0})])
def test_names_give_offsets_unless_they_are_indices(tmp_path, step, expected):
    paths = [save_image(tmp_path / f"site_0_{n * step}.png", make_texture(n)) for n in range(3)]
    assert find_related(*paths) == expected


def test_a_mosaic_is_left_out_and_its_sources_are_split(tmp_path):
    root = tmp_path / "data"
    sources = ""
    for index in range(4):
        save_geotiff(root / f"s{index}.tif", index, 500_000 + 96 * index)
        sources += (
            f'<SimpleSource><SourceFilename relativeToVRT="1">s{index}.tif</SourceFilename>'
            '<SrcRect xOff="0" yOff="0" xSize="96" ySize="96"/>'
            f'<DstRect xOff="{96 * index}" yOff="0" xSize="96" ySize="96"/></SimpleSource>'
        )
    band = f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand>'
    write(root / "mosaic.vrt", f'<VRTDataset rasterXSize="384" rasterYSize="96">{band}</VRTDataset>')
    write_labels(root)
    train, test = split_dataset(root)
    assert (len(train), len(test), train | test) == (3, 1, {"s0", "s1", "s2", "s3"})


def test_scenes_of_one_area_have_no_independent_split(cli, tmp_path):
    for index in range(3):
        save_geotiff(tmp_path / f"data/s{index}.tif", index, 500_000 + index)
    write_labels(tmp_path / "data")
    result = cli("prepare-splits", "data", "--novel", "ship")
    assert (result.exit_code, "No independent test set exists" in result.stderr) == (2, True)


@pytest.mark.parametrize("keep_annotations", [True, False])
def test_tiles_of_one_scene_are_split_with_a_gap(cli, tmp_path, keep_annotations):
    scene = save_image(tmp_path / "scene.png", make_texture(0, 304, 304))
    labels = write(tmp_path / "boxes.csv", "image,xmin,ymin,xmax,ymax,label\nscene,1,1,9,9,ship\n")
    tiles = cli("tile", scene, "--labels", labels, "--size", 64, "--overlap", 16).path
    if not keep_annotations:
        tiles = shutil.copytree(tiles / "images", tmp_path / "data")
        write_labels(tiles)
    train, test = read_subsets(cli("prepare-splits", tiles).path)
    offsets = [np.array([name.split("_")[-2:] for name in names], int) for names in (train, test)]
    assert np.abs(offsets[0][:, None] - offsets[1]).max(-1).min() == 96
    assert len(train) > 2 * len(test) > 10
    assert shares_content(find_scenes(next(tiles.rglob("scene_*"))), find_scenes(scene))


def write_empty_shot_index(staging):
    path = staging.path / ttl.SHOT_INDEX
    path.parent.mkdir(exist_ok=True)
    path.touch()
    return {}


def test_ttl_flags_a_copy_of_a_test_scene(tmp_path, monkeypatch):
    root = tmp_path / "data"
    workspace = Workspace.open(tmp_path / "workspace")
    for index, subset in enumerate(("train", "test")):
        save_image(root / subset / f"s{index}.png", make_texture(index))
    write_labels(root)
    splits = prepare_splits(root, workspace=workspace)
    card = SimpleNamespace(novel=("ship",), dense=False, base_heads=None, second_opinion=False)
    monkeypatch.setattr(ttl, "read_card", lambda model: SimpleNamespace(latest_group=card))
    monkeypatch.setattr(
        ttl, "_build_model", lambda ws, model, splits, scenes, on_test, *_: {"on_test": on_test}
    )
    model = workspace.produce(
        "model",
        stage="finetune",
        revision=1,
        settings=PrepareSplitsSettings(),
        build=write_empty_shot_index,
        inputs={"splits": splits},
    )
    for index, expected in enumerate((False, True)):
        copy = save_image(tmp_path / "copy.jpg", make_texture(index))
        assert ttl.ttl(str(copy), model=model, workspace=workspace).manifest.summary["on_test"] is expected


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    crops=st.lists(
        st.tuples(
            st.integers(0, 1),
            st.integers(0, 5),
            st.integers(0, 2),
            st.sets(st.sampled_from(list(COPY_OPERATIONS)), max_size=2),
        ),
        min_size=2,
        max_size=10,
    ),
    seed=st.integers(0, 100),
    is_georeferenced=st.booleans(),
)
def test_no_test_content_reaches_training(tmp_path_factory, crops, seed, is_georeferenced):
    root = tmp_path_factory.mktemp("layout") / "data"
    positions = {}
    for index, (scene, column, row, copies) in enumerate(crops):
        x = 48 * column
        y = 48 * row
        if is_georeferenced:  # Other pixels for each crop, as on another date.
            image = make_texture(index)
            save_geotiff(root / f"c{index}.tif", index, 500_000 + 1000 * scene + x, 5_000_000 - y)
        else:
            image = make_texture(scene, 336, 192).crop((x, y, x + 96, y + 96))
            save_image(root / f"c{index}.png", image)
        positions[f"c{index}"] = scene, x, y
        for name in copies:
            path = save_image(root / f"c{index}{name}", COPY_OPERATIONS[name](image))
            positions[path.stem] = scene, x, y

    def is_overlapping(first, second):
        return first[0] == second[0] and max(abs(first[1] - second[1]), abs(first[2] - second[2])) < 96

    write_labels(root)
    if all(is_overlapping(*pair) for pair in product(positions.values(), repeat=2)):
        with pytest.raises(InputError, match="No independent test set"):
            split_dataset(root, seed=seed)
        return
    train, test = split_dataset(root, seed=seed)
    assert min(len(train), len(test)) > 0
    assert [(a, b) for a, b in product(train, test) if is_overlapping(positions[a], positions[b])] == []


@pytest.mark.parametrize("size", [(240, 160), (160, 240)])
def test_letterboxed_copy_is_related(tmp_path, size):
    image = make_texture(0, *size)
    letterboxed = PIL.ImageOps.pad(image, (320, 320), color=(114, 114, 114))
    images = {"a.png": image, "b.jpg": letterboxed, "c.png": make_texture(1, *size)}
    assert find_related(*(save_image(tmp_path / name, item) for name, item in images.items())) == {0, 1}


def test_placeholder_transform_does_not_relate_scenes(tmp_path):
    paths = [save_geotiff(tmp_path / f"{seed}.tif", seed, 0, 0, None, 0.5) for seed in range(2)]
    assert find_related(*paths) == {0}


def test_training_part_of_a_test_object_on_a_seam_is_ignored(tmp_path):
    directory = tmp_path / "data"
    for index, name in enumerate("ab"):
        save_geotiff(directory / f"{name}.tif", index, 500_000 + 96 * index)
    rows = ["a.tif,90,10,96,20", "a.tif,90,50,96,60", "b.tif,0,10,5,20"]
    write(directory / "boxes.csv", "image,xmin,ymin,xmax,ymax,label\n" + "".join(f"{r},ship\n" for r in rows))
    artifact = prepare_splits(
        directory,
        test_list=write(tmp_path / "test.txt", "b"),
        settings=PrepareSplitsSettings(novel=("ship",)),
        workspace=tmp_path / "workspace",
    )
    assert read_splits(artifact.path).instances.ignore.tolist() == [True, False, False]


def test_directories_that_only_contain_a_subset_word_are_no_split(tmp_path):
    directory = tmp_path / "data"
    for seed, name in enumerate(("train_station", "test_track", "harbor")):
        save_image(directory / name / f"{seed}.png", make_texture(seed))
    write_labels(directory)
    assert set.union(*split_dataset(directory)) == {"0", "1", "2"}


def test_split_column_declares_the_subsets(tmp_path):
    directory = tmp_path / "data"
    subsets = ["test", "Train", "test", "test"]
    for seed in range(len(subsets)):
        save_image(directory / f"{seed}.png", make_texture(seed))
    rows = "".join(f"{seed}.png,1,1,9,9,ship,{subset}\n" for seed, subset in enumerate(subsets))
    write(directory / "boxes.csv", "image,xmin,ymin,xmax,ymax,label,split\n" + rows)
    assert split_dataset(directory) == [{"1"}, {"0", "2", "3"}]


def test_unlabelled_test_directory_is_not_background_in_a_redrawn_split(tmp_path):
    directory = tmp_path / "data"
    for seed, subset in enumerate(("train", "train", "test")):
        save_image(directory / subset / "images" / f"{seed}.png", make_texture(seed))
        if subset == "train":
            write(directory / subset / "labels" / f"{seed}.txt", "0 0.5 0.5 0.2 0.2")
    write(directory / "classes.txt", "ship")
    assert set.union(*split_dataset(directory, test_fraction=0.5)) == {"0", "1"}
