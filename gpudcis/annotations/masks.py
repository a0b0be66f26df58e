"""Epithelium masks: images that cover the whole slide at any resolution."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from gpudcis.errors import InputError
from gpudcis.slides.info import SlideInfo

IGNORE, EPITHELIUM, OTHER = 0, 1, 2
_VALID_VALUES = "0 (ignore), 1 (epithelium) and 2 (other)"


def read_mask(path: Path | str, info: SlideInfo | None) -> np.ndarray:
    """Return the mask at `path` at its own resolution, as uint8: 0 ignore, 1 epithelium, 2 other.

    Raises `InputError` for other values, a lossy or colour image, or an aspect ratio unlike that of `info`.
    """
    try:
        # Pillow warns from half its limit, and refuses past it.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if info:
                _check_shape(path, image.size, info)
            if image.mode == "1":
                raise InputError(
                    f"{path}: a black-and-white mask is ambiguous; save it with the values {_VALID_VALUES}"
                )
            if image.format == "JPEG":
                raise InputError(f"{path}: JPEG changes a mask's values; export it as PNG")
            mask = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: the mask has too many pixels; export it at a lower resolution") from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a complete PNG or TIFF image"
        raise InputError(f"{path}: cannot read the mask: {cause}") from error
    if mask.ndim == 3:
        if (mask != mask[..., :1]).any():
            raise InputError(f"{path}: the mask is in colour; save it as one channel with the values {_VALID_VALUES}")
        mask = mask[..., 0]
    is_invalid = (mask != IGNORE) & (mask != EPITHELIUM) & (mask != OTHER)
    if is_invalid.any():
        values = ", ".join(map(str, np.unique(mask[is_invalid])[:5]))
        raise InputError(f"{path}: the mask holds the values {values}; use only {_VALID_VALUES}")
    return mask.astype(np.uint8)


def _check_shape(path: Path | str, size: tuple[int, int], info: SlideInfo) -> None:
    """Require one scale that gives both sides, each rounded up or down."""
    width, height = size
    if (width - 1) * info.height >= (height + 1) * info.width or (height - 1) * info.width >= (width + 1) * info.height:
        raise InputError(
            f"{path}: the mask is {width} × {height} pixels, not the shape of its slide "
            f"({info.width} × {info.height}); export it over the whole slide"
        )
