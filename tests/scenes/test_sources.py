from pathlib import Path

import pytest
import rasterio.shutil
from PIL import Image

from fsodkit.errors import InputError
from fsodkit.scenes.sources import find_scenes, list_scene_files
from tests.scenes.rasters import noise, render_scene, write


def test_ids_are_stems_until_they_clash(tmp_path):
    names = ["a/x.tif", "b/X.tif", "b/y.png", "b/y.tif", "c/día #1 (50%)!.tif", "d/c/z.tif", "e/c/z.tif"]
    for name in [*names, ".hidden/h.tif", "a/._x.tif"]:
        write(tmp_path / name, noise(1, 2, 3))
    images = find_scenes([tmp_path, tmp_path / "a/x.tif"])
    assert [image.id for image in images] == [
        "a_x",
        "b_X",
        "b_y_png",
        "b_y_tif",
        "día #1 (50%)!",
        "c_z_6",
        "c_z_7",
    ]
    assert [(i.path, i.width, i.height) for i in images] == [(str(tmp_path / n), 3, 2) for n in names]


def test_a_missing_path_and_a_folder_without_images_are_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.tif: no such file"):
        find_scenes([tmp_path / "gone.tif"])
    with pytest.raises(InputError, match="no images in this folder"):
        find_scenes([tmp_path])


def test_scene_files_hold_sidecars_and_a_vrts_sources(tmp_path):
    source = write(tmp_path / "parts/a.png", noise(1, 2, 2))
    (tmp_path / "parts/a.PGW").write_text("1\n0\n0\n-1\n5\n5\n")
    (tmp_path / "parts/other.pgw").touch()
    rasterio.shutil.copy(source, tmp_path / "a.vrt", driver="VRT")
    assert {Path(f).name for f in list_scene_files(find_scenes([tmp_path / "a.vrt"]))} == {
        "a.vrt",
        "a.png",
        "a.PGW",
    }


def test_exif_rotation_is_reported_and_never_applied(tmp_path, caplog):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    (found,) = find_scenes([tmp_path])
    assert (found.width, found.height) == (32, 16)
    assert render_scene(found.path)[0][12, [4, 28], 0].tolist() == [255, 0]
    assert "a.jpg: EXIF rotation is not applied" in caplog.text


def test_isaid_masks_in_a_folder_are_not_scenes(real_data):
    assert [image.id for image in find_scenes([real_data / "isaid" / "val"])] == ["P0003", "P0004"]


@pytest.mark.parametrize("path_type", [str, Path])
def test_one_path_is_one_scene(tmp_path, path_type):
    path = tmp_path / "scene.png"
    Image.new("RGB", (8, 4)).save(path)
    assert [(scene.path, scene.width) for scene in find_scenes(path_type(path))] == [(str(path), 8)]
