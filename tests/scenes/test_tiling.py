import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.scenes import tiling
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.tiling import compute_tile_offsets
from tests.scenes.rasters import noise, write


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (525, [0]),
        (800, [0]),
        (801, [0, 1]),
        (1300, [0, 500]),
        (1400, [0, 600]),
        (1401, [0, 600, 601]),
        (2000, [0, 600, 1200]),
        (4000, [0, 600, 1200, 1800, 2400, 3000, 3200]),
    ],
)
def test_starts_are_those_of_the_isaid_tools(length, expected):
    assert compute_tile_offsets(length, 800, 200) == expected


@given(st.integers(1, 90), st.integers(1, 40), st.data())
def test_distinct_full_windows_cover_every_pixel(length, size, data):
    found = compute_tile_offsets(length, size, data.draw(st.integers(0, size - 1)))
    assert {start + i for start in found for i in range(min(size, length))} == set(range(length))
    assert len(set(found)) == len(found)


@given(st.integers(201, 9000), st.floats(0, 1))
def test_an_object_within_the_overlap_is_whole_in_some_window(length, georeference):
    left = georeference * (length - 200)
    assert any(
        start <= left and left + 200 <= start + 800 for start in compute_tile_offsets(length, 800, 200)
    )


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    values = noise(2, 45, 70, "uint16")
    with Scene(write(tmp_path_factory.mktemp("cut") / "a.tif", values, mask=values[0] > 99)) as scene:
        yield scene, values


@given(st.integers(8, 80), st.floats(0, 0.7), st.integers(1, 9000))
def test_every_window_is_pixel_exact_whatever_the_panels(masked, size, fraction, budget):
    scene, values = masked
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_STRIPED_PANEL_BYTES", budget)
        blocks = {(x, y): block for x, y, block in tiling.read_tile_blocks(scene, size, int(size * fraction))}
    for x0, y0 in product(*(compute_tile_offsets(side, size, int(size * fraction)) for side in (70, 45))):
        block, x1, y1 = blocks.pop((x0, y0)), x0 + size, y0 + size
        assert np.array_equal(block.values, values[:, y0:y1, x0:x1])
        assert np.array_equal(block.mask, values[0, y0:y1, x0:x1] > 99)
    assert not blocks


@pytest.mark.parametrize("name", ["striped.tif", "a.png"])
def test_a_striped_file_is_read_once_in_row_order_in_bounded_memory(name, tmp_path):
    rows = []
    with Scene(write(tmp_path / name, np.ones((1, 3000, 1000), "uint8"))) as scene:
        read = scene.read
        scene.read = lambda window, **options: rows.append(window[1::2]) or read(window, **options)
        tracemalloc.start()
        count = sum(1 for _ in tiling.read_tile_blocks(scene, 200, 50))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == 7 * 20
    assert [top for top, _ in rows] + [3000] == [0] + [bottom for _, bottom in rows]
    assert peak < 600_000  # of a scene of 3,000,000 bytes
