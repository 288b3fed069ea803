"""Encoding one scene's tiles as GeoTIFF, PNG or JPEG files."""

from io import BytesIO
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import PIL.Image
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.io import DatasetWriter, MemoryFile

from fsodkit.errors import InputError
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.scenes.opening import create_raster
from fsodkit.scenes.pixels import RasterBlock
from fsodkit.scenes.radiometry import Radiometry
from fsodkit.scenes.reader import Scene
from fsodkit.scenes.tile_metadata import METADATA_TAG, TileMetadata

_RGBA = [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha]
_SIDECAR = ".aux.xml"
_JPEG_QUALITY = 95


class TileWriter:
    """Reads the scene's metadata at construction, so that `write` can run on any thread."""

    def __init__(self, scene: Scene, suffix: str) -> None:
        raster = scene.raster
        self.scene = scene
        self.suffix = suffix
        self.georeference = scene.georeference
        self.radiometry: Radiometry | None = None
        if suffix != "tif" or not scene.dtype.startswith("complex"):
            self.radiometry = scene.radiometry
        if suffix != "tif" and len(scene.radiometry.bands) > 3:
            raise InputError(
                f"{scene.path}: --format {suffix} holds three bands, and {len(scene.radiometry.bands)} are "
                "selected. Use --format tif."
            )
        self._position = scene.position
        self._needs_sidecar = suffix != "tif" and bool(self._position)
        self._alpha = scene.render_radiometry.alpha if self.radiometry else None
        self._fill_values = scene.render_radiometry.fill_values if self.radiometry else ()
        self._metadata = _build_metadata(scene) if self.radiometry else None
        self._band_metadata = raster.descriptions, raster.scales, raster.offsets
        # A GeoTIFF has one nodata value for all bands, and no transparent colours: others need a mask.
        self._has_uniform_nodata = len(set(map(str, raster.nodatavals))) == 1
        self._nodata = raster.nodata if self._has_uniform_nodata else None
        self._color_interpretations = [
            ColorInterp.undefined
            if interpretation == ColorInterp.alpha and band != self._alpha
            else interpretation
            for band, interpretation in enumerate(raster.colorinterp, 1)
        ]

    def write(self, block: RasterBlock, x: int, y: int, path: Path) -> bool:
        """Write the tile at pixel `x`, `y` atomically. Return False, and write nothing, if all is nodata."""
        if path.exists():  # left by an interrupted run of the same command
            return True
        data_bands = [band for band in block.bands if band != self._alpha]
        valid = self.scene.compute_valid_mask(block, self._alpha, data_bands, self._fill_values)
        if not valid.any():
            return False
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, GDAL_PAM_ENABLED=self._needs_sidecar):
            encode = self._encode_geotiff if self.suffix == "tif" else self._encode_rendered
            data, sidecar = encode(block, valid, x, y)
        if sidecar:
            path.with_name(path.name + _SIDECAR).write_bytes(sidecar)
        # The name is fixed, so that a resumed run overwrites what a killed run left.
        partial_path = path.with_name(path.name + ".part")
        partial_path.write_bytes(data)
        partial_path.replace(path)
        return True

    def _encode_geotiff(
        self, block: RasterBlock, valid: NDArray[np.bool_], x: int, y: int
    ) -> tuple[bytes, bytes]:
        """Whole strips are compressed as they are written, which frees other threads and copies nothing."""
        scene = self.scene
        values = block.values
        predictor = {"u": 2, "i": 2, "f": 3}.get(values.dtype.kind, 1) if scene.palette is None else 1
        options = {"compress": "zstd", "zstd_level": 1, "predictor": predictor, "num_threads": 1}
        options |= {"blockysize": 200, "interleave": "band", "nodata": self._nodata}
        options["alpha"] = "yes" if self._color_interpretations[-1] == ColorInterp.alpha else "unspecified"
        if scene.palette is None:
            options["photometric"] = "rgb" if self._color_interpretations[:3] == _RGBA[:3] else "minisblack"
        with MemoryFile() as file:
            with self._create_tile(file.name, "GTiff", values, scene.dtype, x, y, **options) as tile:
                if scene.palette is not None:
                    tile.write_colormap(1, dict(enumerate(map(tuple, scene.palette.tolist()))))
                tile.colorinterp = self._color_interpretations
                tile.descriptions, tile.scales, tile.offsets = self._band_metadata
                if self.radiometry:
                    self._write_metadata(tile, rendered=scene.rendered)
                tile.write(values)
                if (
                    scene.masked or scene.palette is not None or not self._has_uniform_nodata
                ) and not valid.all():
                    tile.write_mask(valid)
            return bytes(file.getbuffer()), b""

    def _encode_rendered(
        self, block: RasterBlock, _: NDArray[np.bool_], x: int, y: int
    ) -> tuple[bytes, bytes]:
        rgb, valid = self.scene.render(block)
        if self.suffix == "jpg" and not self._position and valid.all():
            # With no georeference or mask to store, Pillow takes a third of GDAL's time.
            buffer = BytesIO()
            comment = self._encode_metadata(rendered=True, dtype="uint8", count=3)
            PIL.Image.fromarray(rgb).save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=comment)
            return buffer.getvalue(), b""
        with_alpha = self.suffix == "png" and not valid.all()
        values = (np.dstack([rgb, valid * np.uint8(255)]) if with_alpha else rgb).transpose(2, 0, 1)
        with self._create_tile("", "MEM", values, "uint8", x, y) as tile:
            tile.write(values)
            tile.colorinterp = _RGBA[: len(values)]
            self._write_metadata(tile, rendered=True)
            if self.suffix == "png":
                return _encode_raster(tile, "PNG", zlevel=1, write_metadata_as_text="yes")
            if not valid.all():
                tile.write_mask(valid)
            return _encode_raster(
                tile, "JPEG", quality=_JPEG_QUALITY, comment=tile.get_tag_item(METADATA_TAG)
            )

    def _create_tile(
        self, name: str, driver: str, values: NDArray[Any], dtype: str, x: int, y: int, **profile: Any
    ) -> DatasetWriter:
        """An empty raster of the shape of `values`, georeferenced at pixel `x`, `y`."""
        if self._position:
            profile |= self._position.translate(x, y).profile()
        count, height, width = values.shape
        return create_raster(name, driver, width, height, count, dtype=dtype, **profile)

    def _write_metadata(self, tile: DatasetWriter, *, rendered: bool) -> None:
        text = self._encode_metadata(rendered=rendered, dtype=tile.dtypes[0], count=tile.count)
        tile.update_tags(**{METADATA_TAG: text})

    def _encode_metadata(self, *, rendered: bool, dtype: str, count: int) -> str:
        assert self._metadata
        metadata = self._metadata.model_copy(update={"rendered": rendered, "dtype": dtype, "count": count})
        return metadata.model_dump_json(exclude_defaults=True)


def _build_metadata(scene: Scene) -> TileMetadata:
    """Return the metadata from which a tile of `scene` reproduces its input for either scaling method."""
    radiometry = scene.radiometry
    if scene.tile_metadata and scene.tile_metadata.fsodkit_radiometry == radiometry:
        return scene.tile_metadata
    spec = scene.input_spec
    percentile_radiometry = radiometry
    if spec.scaling != "percentile":
        bands = radiometry.bands if spec.bands else None
        percentile_radiometry = scene.fit_radiometry(
            InputSpec(bands=bands, alpha=spec.alpha, scaling="percentile")
        )
    return TileMetadata(
        fsodkit_radiometry=radiometry,
        rendered=scene.rendered,
        dtype=scene.dtype,
        count=scene.raster.count,
        scaling=spec.scaling,
        percentile_radiometry=None if percentile_radiometry == radiometry else percentile_radiometry,
        band_layout=scene.band_layout,
    )


def _encode_raster(tile: DatasetWriter, driver: str, **options: Any) -> tuple[bytes, bytes]:
    """The file and its sidecar. `copy` frees other threads while it compresses; closing a writer does not."""
    directory = uuid4().hex
    with (
        MemoryFile(dirname=directory, filename="tile") as file,
        MemoryFile(dirname=directory, filename="tile" + _SIDECAR) as sidecar,
    ):
        rasterio.shutil.copy(tile, file.name, driver=driver, **options)
        return bytes(file.getbuffer()), bytes(sidecar.getbuffer()) if len(sidecar) else b""
