"""Conversion of a slide's colours to sRGB through its embedded ICC profile."""

import io
from functools import lru_cache

import numpy as np

from gpudcis.kernels.color_table import build_color_grid, pack_color_table

MAX_NEGLIGIBLE_CHANGE = 2
"""In grey levels. Variants of the sRGB profile differ from each other by rounding."""


@lru_cache(maxsize=4)
def build_srgb_table(icc_profile: bytes) -> np.ndarray | None:
    """Return the table for `apply_color_table` that converts from `icc_profile` to sRGB; None if nothing changes.

    Raises `ValueError` if `icc_profile` is invalid or not for RGB.
    """
    from PIL import Image, ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(str(error)) from error
    colors = build_color_grid()
    converted = np.asarray(transform.apply(Image.fromarray(colors)))
    # Near black, the steep sRGB curve magnifies a profile's rounding, and no stain is that saturated.
    changes = np.abs(converted.astype(np.int16) - colors)[colors >= 32]
    return pack_color_table(converted) if changes.max() > MAX_NEGLIGIBLE_CHANGE else None
