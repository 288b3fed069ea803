import numpy as np
from PIL import Image

from fsodkit.report.contact_sheet import write_contact_sheet
from fsodkit.report.drawing import draw_boxes
from fsodkit.scenes.sources import find_scenes
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances

CYAN = (0, 229, 255)


def test_box_is_drawn_on_its_border_pixels_in_class_colour():
    rgb = np.zeros((100, 100, 3), np.uint8)
    image = draw_boxes(rgb, [(20, 40, 60, 80), (90, 90, 90, 90)], [1, 0], ["a", "día"], [0.9, 0.1])
    assert [x for x in range(100) if image.getpixel((x, 60)) == CYAN] == [20, 59]
    assert image.getpixel((20, 35)) == CYAN  # the caption
    assert not rgb.any()
    assert not np.asarray(draw_boxes(rgb, [], [], [])).any()


def test_the_contact_sheet_shows_a_labelled_tile_first(tmp_path):
    for i in range(14):
        Image.new("RGB", (96, 96), (200, 0, 0) if i == 5 else "black").save(tmp_path / f"{i:02}.png")
    tiles = Dataset(
        find_scenes([tmp_path]), ("a", "b"), Instances.from_boxes((10, 10, 50, 50), image_indices=5, labels=1)
    )
    write_contact_sheet(tmp_path / "sheet.png", tiles, range(14))
    sheet = Image.open(tmp_path / "sheet.png")
    assert [sheet.getpixel((8 + x, 100)) for x in (39, 40, 199, 200)] == [
        (200, 0, 0),
        CYAN,
        CYAN,
        (200, 0, 0),
    ]
