"""Reading one block of the tissue map's grid from a slide."""

from gpudcis.kernels.device import Array
from gpudcis.slides.slide import Slide
from gpudcis.utils.geometry import Box


def read_block(slide: Slide, map_mpp: float, box: Box, upsample_factor: int) -> Array:
    """Return `box`, in map pixels of `map_mpp` µm, as uint8 RGB that is `upsample_factor` times finer than the map.

    Past the slide's edge the last pixels repeat, because white padding would be measured as a border.
    """
    mpp = map_mpp / upsample_factor
    requested = Box(*(upsample_factor * edge for edge in box))
    inside = requested.clip(Box(0, 0, *slide.get_shape(mpp)))
    rgb = slide.read_region(mpp, inside.top, inside.left, *inside.shape)
    if inside == requested:
        return rgb
    margins = (0, requested.bottom - inside.bottom), (0, requested.right - inside.right), (0, 0)
    return slide.device.xp.pad(rgb, margins, mode="edge")
