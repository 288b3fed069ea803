"""Small rasters for tests."""

import warnings

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.transform import Affine

from fsodkit.scenes.reader import Scene

UTM = {"crs": "EPSG:32631", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 4_650_000)}


def noise(bands, height, width, dtype="uint8", low=1, high=255):
    return np.random.default_rng(0).integers(low, high, (bands, height, width)).astype(dtype)


def write(path, values, *, kinds=None, descriptions=None, mask=None, palette=None, **profile):
    count, height, width = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(
            path, "w", width=width, height=height, count=count, dtype=values.dtype, **profile
        ) as file:
            if kinds:
                file.colorinterp = [ColorInterp[kind] for kind in kinds.split()]
            if descriptions:
                file.descriptions = descriptions.split()
            if palette:
                file.write_colormap(1, palette)
            file.write(values)
            if mask is not None:
                file.write_mask(mask)
    return path


def render_scene(path, window=None, **options):
    with Scene(path, **options) as scene:
        return scene.picture(window or (0, 0, scene.width, scene.height))
