"""Settings of the shape in which objects are output."""

from typing import Literal

from fsodkit.settings.base import Settings

Geometry = Literal["box", "oriented", "polygon", "point"]

DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
NO_SEGMENTER = "none"


class GeometrySettings(Settings):
    """The settings that `predict`, `find` and `evaluate` share for shapes."""

    geometry: Geometry = "box"
    """The shape of each object: an axis-aligned box, an oriented box, a polygon or a point."""
    segmenter: str = DEFAULT_SEGMENTER
    """The SAM 2.1 model that turns boxes into shapes: a Hugging Face name, a directory or a weights file.
    With `none`, a shape is the learned oriented box, or else the box."""

    @property
    def has_polygons(self) -> bool:
        """Whether the geometry needs more than each object's box."""
        return self.geometry in ("oriented", "polygon")
