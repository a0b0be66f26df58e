"""Slide metadata, which is known without decoding pixels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SlideInfo:
    """The geometry and format of a slide. `width` and `height` are in level-0 pixels."""

    width: int
    height: int
    mpp: tuple[float, float]
    """Micrometres per level-0 pixel, along x and y."""
    mpp_source: str
    """`override`, `vendor` or `tiff-tags`."""
    format: str
    bounds_origin: tuple[int, int] = (0, 0)
    """The level-0 (x, y) that is the origin in viewers that crop to the scanned area, such as QuPath."""
