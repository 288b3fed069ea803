"""`index.gpkg`: the footprint of each tile."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyogrio
import pyogrio.raw
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError

from fsodkit.errors import FsodkitError
from fsodkit.formats.vector_io import open_for_writing
from fsodkit.scenes.georeference import WGS84, Georeference, reproject
from fsodkit.structures.dataset import Image

_CORNERS = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])


def write_tile_index(
    path: Path, tiles: Sequence[Image], georeferences: dict[str | None, Georeference]
) -> None:
    """Write the footprints of the georeferenced tiles, in the scenes' common CRS or else in WGS84."""
    tiles = [tile for tile in tiles if tile.scene in georeferences]
    crs_set = {georeference.crs for georeference in georeferences.values()}
    crs = crs_set.pop() if len(crs_set) == 1 else WGS84
    footprints = [
        _compute_footprints(list(group), georeferences[s], crs)
        for s, group in groupby(tiles, lambda t: t.scene)
    ]
    columns = {
        "file_name": np.array([Path(tile.path).name for tile in tiles], object),
        "scene": np.array([tile.scene for tile in tiles], object),
        "subset": np.array([tile.subset for tile in tiles], object),
        "x_px": np.array([tile.x for tile in tiles]),
        "y_px": np.array([tile.y for tile in tiles]),
    }
    geometry = shapely.to_wkb(np.concatenate(footprints))
    # A fixed date keeps the artifact's hash the same for the same tiles.
    pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": "2000-01-01T00:00:00.000Z"})
    try:
        with open_for_writing(path) as target:
            pyogrio.raw.write(
                target,
                geometry,
                list(columns.values()),
                list(columns),
                layer="tiles",
                geometry_type="Polygon",
                crs=crs,
                dataset_options={"VERSION": "1.2"},  # GDAL before 3.7 warns about later versions
            )
    except (DataSourceError, DataLayerError) as error:
        raise FsodkitError(
            f"{path}: cannot be written ({error}). Check that the disk has free space."
        ) from error
    finally:
        pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": None})


def _compute_footprints(tiles: list[Image], georeference: Georeference, crs: str) -> NDArray[np.object_]:
    """All four corners, so that rotated grids are right. None where a scene cannot be projected to `crs`."""
    windows = np.array([(tile.x, tile.y, tile.width, tile.height) for tile in tiles])
    corners = georeference.to_map(windows[:, None, :2] + windows[:, None, 2:] * _CORNERS)
    rings = reproject(corners, georeference.crs, crs).reshape(-1, 4, 2)
    is_finite = np.isfinite(rings).all(axis=(1, 2))
    return np.where(is_finite, shapely.polygons(np.nan_to_num(rings)), np.array(None))
