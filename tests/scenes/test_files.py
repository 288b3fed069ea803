from fsodkit.formats.discovery import discover_layout
from fsodkit.scenes.files import list_input_files
from fsodkit.scenes.sources import resolve_scene_paths


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('{"format": 1, "needs_fsodkit": "0.1.0"}' * name.endswith("manifest.json"))


def test_hidden_files_archive_litter_artifacts_and_link_loops_are_not_input(tmp_path):
    touch(tmp_path, "a.tif", "b/c.txt", ".d.tif", ".e/f.tif", "__MACOSX/g.tif")
    touch(tmp_path, "tiles/v1/manifest.json", "tiles/v1/images/h.tif")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert list_input_files(tmp_path) == [tmp_path / "a.tif", tmp_path / "b/c.txt"]
    assert resolve_scene_paths([tmp_path]) == [str(tmp_path / "a.tif")]


def test_a_named_artifact_gives_its_images_and_labels_but_not_its_contact_sheet(tmp_path):
    tiles = tmp_path / "v1"
    touch(tiles, "manifest.json", "annotations.json", "contact_sheet.jpg", "images/a.tif")
    layout = discover_layout([tiles], label_format="coco")
    assert list(layout.image_paths) == resolve_scene_paths([tiles]) == [str(tiles / "images/a.tif")]
    assert layout.files == (tiles / "annotations.json",)


def test_a_users_own_manifest_does_not_hide_its_folder(tmp_path):
    touch(tmp_path, "v1/a.tif", "v2/b.tif")
    (tmp_path / "v2/manifest.json").write_text('{"format": 1, "delivery": "March"}')
    assert resolve_scene_paths([tmp_path]) == [str(tmp_path / "v1/a.tif"), str(tmp_path / "v2/b.tif")]
    assert resolve_scene_paths([tmp_path / "v2"]) == [str(tmp_path / "v2/b.tif")]
