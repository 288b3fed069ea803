import tracemalloc

import numpy as np
import pytest
import rasterio
from rasterio.io import MemoryFile

from fsodkit.errors import InputError
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import UTM, noise, render_scene, write


@pytest.mark.parametrize("shape", [(1, 30, 40), (3, 30, 40), (4, 30, 40), (5, 1030, 1040)])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int64", "float32"])
def test_an_array_equals_a_file_of_the_same_values(dtype, shape, tmp_path):
    values = noise(*shape, dtype, high=3000)
    array = values.transpose(1, 2, 0).squeeze()
    with Scene(write(tmp_path / "a.tif", values)) as expected, Scene(array) as scene:
        assert scene.radiometry == expected.radiometry
        assert scene.georeference is None
        for size in (None, (7, 5)):
            np.testing.assert_equal(
                scene.picture((3, 4, 33, 24), size), expected.picture((3, 4, 33, 24), size)
            )


def test_a_sparse_array_has_the_radiometry_of_its_file(tmp_path):
    values = np.zeros((1, 1500, 1300), "uint16")
    values[:, :20, :20] = noise(1, 20, 20, "uint16", 5000, 6000)
    with Scene(write(tmp_path / "a.tif", values)) as expected:
        assert Scene(values[0]).radiometry == expected.radiometry


@pytest.mark.parametrize(
    "array", [np.array([[False, True]]), np.float16([[0, 1]]), np.array([[0, 255]], ">u2")]
)
def test_dtypes_that_gdal_lacks_are_converted(array):
    assert Scene(array).picture((0, 0, 2, 1))[0][0, :, 0].tolist() == [0, 255]


def test_a_masked_array_has_invalid_pixels():
    rgb, valid = Scene(np.ma.masked_equal(np.uint8([[7, 9]]), 7)).picture((0, 0, 2, 1))
    assert rgb[0, :, 0].tolist() == [0, 9]
    assert valid.tolist() == [[False, True]]


def test_a_large_array_is_not_copied():
    array = np.broadcast_to(np.arange(1000, 21_000, dtype="uint16")[:, None], (20_000, 20_000, 3))
    tracemalloc.start()
    try:
        Scene(array).picture((0, 0, 500, 500))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < array.nbytes / 20


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 64, 64)), r"transpose\(1, 2, 0\)"),
        (np.zeros((1, 8, 8, 3)), "Invalid array shape"),
        (np.zeros((0, 8)), "Invalid array shape"),
        (np.zeros((8, 8), complex), "Invalid array dtype"),
        ([[1]], "Invalid scene of type list"),
    ],
)
def test_an_invalid_source_is_an_error(source, message):
    with pytest.raises(InputError, match=message):
        Scene(source)


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_open_dataset_equals_its_path_and_stays_open(in_memory, tmp_path):
    path = write(tmp_path / "a.tif", noise(3, 20, 20, "uint16", high=3000), kinds="blue green red", **UTM)
    with MemoryFile(path.read_bytes()) as file, file.open() if in_memory else rasterio.open(path) as dataset:
        with Scene(dataset) as scene:
            np.testing.assert_equal(scene.picture((0, 0, 20, 20)), render_scene(path))
            assert scene.georeference.to_map([(2, 0)]).tolist() == [[500_001, 4_650_000]]
        assert not dataset.closed
    with pytest.raises(InputError, match="the dataset is closed"):
        Scene(dataset)
