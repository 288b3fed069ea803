import subprocess
import sys

import pytest

from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.reader import Scene
from tests.scenes.rasters import noise, render_scene, write

RASTERS = {
    "default rgb": (3, "uint8", {}),
    "default rgba": (4, "uint8", {}),
    "tagged bgr": (3, "uint8", {"kinds": "blue green red"}),
    "tagged rgb": (3, "uint16", {"kinds": "red green blue"}),
    "described rgb": (3, "uint8", {"descriptions": "Red Green Blue"}),
    "described bgrn": (4, "uint16", {"descriptions": "blue green red nir"}),
    "described rgbn": (4, "uint8", {"descriptions": "R G B Near-infrared"}),
    "described nrg": (3, "uint8", {"descriptions": "nir red green"}),
    "multispectral": (6, "uint16", {"descriptions": "coastal_blue B2_blue green red_edge B04(Red) NIR1"}),
    "codes": (3, "uint16", {"descriptions": "B02 B03 B04"}),
    "reversed codes": (3, "uint16", {"descriptions": "B4 B3 B2"}),
    "vv vh": (2, "float32", {"descriptions": "Sigma0_VV Sigma0_VH"}),
    "vh vv": (2, "float32", {"descriptions": "VH VV"}),
    "hh hv": (2, "float32", {"descriptions": "HH HV"}),
    "unnamed 1": (1, "uint16", {}),
    "unnamed 3": (3, "uint16", {}),
    "unnamed 4": (4, "uint16", {"descriptions": "Band_1 Band_2 Band_3 Band_4"}),
    "unnamed 6": (6, "uint16", {}),
}


def select_bands(directory, training, training_bands, prediction, explicit_bands=None):
    paths = []
    for name in (training, prediction):
        count, dtype, options = RASTERS[name]
        paths.append(write(directory / f"{name}.tif", noise(count, 8, 8, dtype), **options))
    with Scene(paths[0]) as scene:
        spec = InputSpec(bands=training_bands, band_layouts=(scene.band_layout,))
    with Scene(paths[1], explicit_bands, input_spec=spec) as scene:
        return scene.radiometry.bands


@pytest.mark.parametrize(
    ("training", "training_bands", "prediction", "expected"),
    [
        ("unnamed 3", (3, 2, 1), "default rgb", (1, 2, 3)),
        ("unnamed 4", (3, 2, 1), "multispectral", (5, 3, 2)),
        ("unnamed 4", (3, 2, 1), "unnamed 3", (3, 2, 1)),
        ("tagged bgr", (3, 2, 1), "default rgb", (1, 2, 3)),
        ("default rgb", (3, 2, 1), "default rgb", (3, 2, 1)),
        ("default rgb", (3, 2, 1), "default rgba", (3, 2, 1)),
        ("default rgb", (3, 2, 1), "described rgb", (1, 2, 3)),
        ("default rgb", (3, 2, 1), "tagged rgb", (1, 2, 3)),
        ("default rgb", (3, 2, 1), "tagged bgr", (3, 2, 1)),
        ("described rgb", (3, 2, 1), "tagged bgr", (1, 2, 3)),
        ("described bgrn", (4, 3, 2), "described rgbn", (4, 1, 2)),
        ("described bgrn", (4, 3, 2), "described nrg", (1, 2, 3)),
        ("described bgrn", (4, 3, 2), "multispectral", (6, 5, 3)),
        ("described bgrn", (4, 3, 2), "unnamed 4", (4, 3, 2)),
        ("unnamed 4", (4, 3, 2), "described rgbn", (4, 1, 2)),
        ("default rgba", (4, 1, 2), "described bgrn", (4, 3, 2)),
        ("unnamed 6", (5, 3, 2), "multispectral", (5, 3, 2)),
        ("codes", (3, 2, 1), "reversed codes", (1, 2, 3)),
        ("codes", (3, 2, 1), "default rgb", (1, 2, 3)),
        ("vv vh", (1,), "vh vv", (2,)),
        ("vv vh", (2,), "unnamed 1", (1,)),
        ("default rgb", None, "tagged bgr", (3, 2, 1)),
        ("default rgb", None, "unnamed 1", (1,)),
        ("described bgrn", None, "unnamed 4", (3, 2, 1)),
        ("described bgrn", None, "unnamed 3", (1, 2, 3)),
    ],
)
def test_bands_are_matched_by_name(training, training_bands, prediction, expected, tmp_path):
    assert select_bands(tmp_path, training, training_bands, prediction) == expected


@pytest.mark.parametrize(
    ("training", "training_bands", "prediction", "message"),
    [
        ("described bgrn", (4, 3, 2), "default rgb", "no band named nir"),
        ("described bgrn", (4, 3, 2), "default rgba", "no band named nir"),
        ("described bgrn", (4, 3, 2), "unnamed 3", "range 1-3"),
        ("default rgb", None, "described nrg", "no band named blue"),
        ("vv vh", (1,), "hh hv", "no band named vv"),
        ("unnamed 6", (4, 3, 2), "described rgbn", "bands 4,3,2 of 6"),
        ("unnamed 4", (3, 2, 1), "reversed codes", "whose names match none"),
    ],
)
def test_a_missing_band_is_an_error(training, training_bands, prediction, message, tmp_path):
    with pytest.raises(InputError, match=message):
        select_bands(tmp_path, training, training_bands, prediction)


def test_transparency_is_not_read_as_near_infrared(tmp_path):
    values = noise(4, 8, 8)
    with Scene(write(tmp_path / "rgbn.tif", values)) as scene:
        spec = InputSpec(bands=(4, 1, 2), band_layouts=(scene.band_layout,))
    values[3] = 255
    with pytest.raises(InputError, match="band 4 is a transparency mask"):
        render_scene(write(tmp_path / "rgba.tif", values), input_spec=spec)


def test_explicit_bands_override_band_names(tmp_path):
    assert select_bands(tmp_path, "described bgrn", (4, 3, 2), "described rgb", (2, 1, 3)) == (2, 1, 3)


def test_input_spec_imports_neither_rasterio_nor_torch():
    code = "import sys, fsodkit.artifacts.schemas.model_card; print({'rasterio', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
