"""Between a scene's pixels and the map. Coordinates are always x, y (longitude first)."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.transform import Affine, AffineTransformer, GCPTransformer, RPCTransformer

from fsodkit.errors import InputError
from fsodkit.scenes.files import get_sidecar_path, is_url

WGS84 = "EPSG:4326"

_EARTH_CENTRED = "EPSG:4978"
_EARTH_RADIUS_M = 6_371_008.8


@dataclass(frozen=True)
class Georeference:
    """A scene's georeference, as an affine transform, control points or RPCs (at their mean height)."""

    crs: str
    """WKT; empty if the position has no CRS."""
    model: Affine | list[GroundControlPoint] | RPC
    centre_px: tuple[float, float]

    @classmethod
    def from_raster(cls, raster: DatasetReader) -> Self | None:
        """None if the file gives no position. One from a world file alone has no CRS."""
        centre = (raster.width / 2, raster.height / 2)
        if not raster.transform.is_identity and not raster.transform.is_degenerate:
            crs = raster.crs or _read_prj_sidecar(raster.name)
            return cls(crs.to_wkt() if crs else "", raster.transform, centre)
        points, crs = raster.gcps
        if crs and np.linalg.matrix_rank([(p.col, p.row, 1) for p in points]) == 3:
            return cls(crs.to_wkt(), points, centre)
        return cls(CRS.from_epsg(4326).to_wkt(), raster.rpcs, centre) if raster.rpcs else None

    def to_map(self, xy_px: ArrayLike) -> NDArray[np.float64]:
        """(N, 2) pixel positions, in `crs`."""
        x, y = np.asarray(xy_px, np.float64).reshape(-1, 2).T
        if not len(x):
            return np.empty((0, 2))
        with self._create_transformer() as transformer:
            return np.column_stack(transformer.xy(y, x, offset="ul"))

    def to_pixels(self, xy_crs: ArrayLike) -> NDArray[np.float64]:
        """(N, 2) positions in `crs`, as continuous pixels."""
        x, y = np.asarray(xy_crs, np.float64).reshape(-1, 2).T
        if not len(x):
            return np.empty((0, 2))
        with self._create_transformer() as transformer:
            return np.column_stack(transformer.rowcol(x, y, op=np.positive)[::-1])

    @cached_property
    def resolution_m(self) -> float:
        """The side of a square with the ground area of the centre pixel, in true metres."""
        x, y = self.to_map(np.add(self.centre_px, [(0, 0), (1, 0), (0, 1)])).T
        try:
            corners = np.transpose(warp.transform(self.crs, _EARTH_CENTRED, x, y, np.zeros(3)))
        except CPLE_BaseError, CRSError:  # a site grid, which has units but no datum
            crs = CRS.from_wkt(self.crs)
            unit_m = crs.units_factor[1] * (_EARTH_RADIUS_M if crs.is_geographic else 1)
            corners = np.column_stack([x, y, np.zeros(3)]) * unit_m
        area = np.linalg.norm(np.cross(corners[1] - corners[0], corners[2] - corners[0]))
        return float(f"{np.sqrt(area):.6g}")

    def translate(self, x: int, y: int) -> Self:
        """The georeference of a window that starts at pixel `x`, `y`."""
        model = self.model
        if isinstance(model, Affine):
            a, b, c, d, e, f = model[:6]
            model = Affine(a, b, c + a * x + b * y, d, e, f + d * x + e * y)
        elif isinstance(model, RPC):
            model = RPC(**model.to_dict() | {"samp_off": model.samp_off - x, "line_off": model.line_off - y})
        else:
            model = [GroundControlPoint(p.row - y, p.col - x, p.x, p.y, p.z, id=p.id) for p in model]
        return replace(self, model=model, centre_px=(self.centre_px[0] - x, self.centre_px[1] - y))

    def profile(self) -> dict[str, Any]:
        """The arguments that make `rasterio.open` write this georeference."""
        if isinstance(self.model, RPC):
            return {"rpcs": self.model}
        return {
            "crs": self.crs or None,
            "transform" if isinstance(self.model, Affine) else "gcps": self.model,
        }

    def _create_transformer(self) -> Any:
        if isinstance(self.model, Affine):
            return AffineTransformer(self.model)
        if isinstance(self.model, RPC):
            return RPCTransformer(
                self.model, rpc_height=self.model.height_off, rpc_pixel_error_threshold=1e-4
            )
        return GCPTransformer(self.model)


def reproject(xy: NDArray[np.float64], source: str, target: str) -> NDArray[np.float64]:
    """(N, 2) positions in another CRS. All may be infinite if that CRS cannot hold one of them."""
    try:
        if not len(xy) or source == target or CRS.from_user_input(source) == CRS.from_user_input(target):
            return xy
        return np.column_stack(warp.transform(source, target, *xy.T))
    except CPLE_BaseError, CRSError:
        return np.full(xy.shape, np.inf)


def _read_prj_sidecar(path: str) -> CRS | None:
    """The `.prj` that often comes with a world file, and that GDAL does not read for images."""
    if is_url(path) or not (prj := get_sidecar_path(Path(path), ".prj")).is_file():
        return None
    try:
        return CRS.from_wkt(prj.read_text(encoding="utf-8-sig"))
    except (CRSError, UnicodeDecodeError) as error:
        raise InputError(f"{prj}: not a coordinate system in WKT ({error}). Fix or remove it.") from error
