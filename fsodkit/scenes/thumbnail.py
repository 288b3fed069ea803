"""A quick reduced image of a scene, with its validity mask."""

import functools
from pathlib import Path

from fsodkit.scenes.files import is_url
from fsodkit.scenes.pixels import MaskedImage
from fsodkit.scenes.reader import Scene
from fsodkit.structures.boxes import Window

MAX_SIZE_PX = 1600


def read_thumbnail(path: str, window_px: Window) -> MaskedImage:
    """Return `window_px` of the scene at `path`, sampled by nearest neighbour to at most 1600 px a side.

    That decodes a whole scene if it has no overviews, so the latest results are cached. They are read-only.
    """
    status = None if is_url(path) else Path(path).stat()
    return _read_cached(path, window_px, status and (status.st_ctime_ns, status.st_size))


@functools.lru_cache(maxsize=4)
def _read_cached(path: str, window_px: Window, _stat_signature: object) -> MaskedImage:
    x0, y0, x1, y1 = window_px
    scale = min(1, MAX_SIZE_PX / max(x1 - x0, y1 - y0))
    shape = max(1, round(scale * (y1 - y0))), max(1, round(scale * (x1 - x0)))
    with Scene(path) as scene:
        radiometry = scene.render_radiometry
        bands = sorted({*radiometry.bands, radiometry.alpha or radiometry.bands[0]})
        pixels, valid = scene.render(scene.read(window_px, bands, out_shape=shape))
    pixels.flags.writeable = False
    valid.flags.writeable = False
    return pixels[..., :3], valid
