"""Plain images and arrays. An image's dpi describes a printout, so it gives no pixel size."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np

from gpudcis.slides.base import (
    Level,
    TileSource,
    UnsupportedFormatError,
    check_segment_size,
    make_stain_error,
    make_truncation_error,
)
from gpudcis.slides.discovery import JPEG2000_SIGNATURES, get_suffix
from gpudcis.slides.formats.samples import composite_on_white, convert_to_uint8, estimate_significant_bits

if TYPE_CHECKING:
    from PIL.Image import Image

_BAND_ROWS = 256
"""Converting one band at a time avoids whole copies of the image."""
_PNG_BIT_DEPTH_OFFSET = 24


class ArraySource(TileSource):
    """A single level that is the uint8 (height, width, 3) array `rgb`."""

    def __init__(self, rgb: np.ndarray, format: str = "array", icc_profile: bytes | None = None) -> None:
        self.format, self._rgb, self.icc_profile = format, rgb, icc_profile
        self.levels = [Level(rgb.shape[:2], (1.0, 1.0), rgb.shape[:2])]

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray:
        return self._rgb


def open_image(path: Path) -> TileSource:
    """Open a JPEG, PNG, BMP, WebP or JPEG 2000 file. Raises `UnsupportedFormatError` for other formats."""
    from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    if get_suffix(path) == ".mrxs":
        raise UnsupportedFormatError("its JPEG is only a preview of the slide")
    with path.open("rb") as file:
        header = file.read(32)
        if header.startswith(JPEG2000_SIGNATURES):
            from gpudcis.slides.formats.jpeg2000 import Jpeg2000Source

            return Jpeg2000Source(path)
        # The plug-ins are called directly because Image.open has a lower size limit of its own.
        image_class: Callable[[BinaryIO], Image] | None = {
            b"\xff\xd8": JpegImagePlugin.JpegImageFile,
            b"\x89P": PngImagePlugin.PngImageFile,
            b"BM": BmpImagePlugin.BmpImageFile,
            b"RI": WebPImagePlugin.WebPImageFile,
        }.get(header[:2])
        if image_class is None:
            raise UnsupportedFormatError("not a JPEG, PNG, BMP, WebP or JPEG 2000 file")
        file.seek(0)
        try:
            image = image_class(file)
            check_segment_size(path, image.width * image.height)
            if image.mode not in ("RGB", "RGBA", "P", "CMYK"):
                raise make_stain_error(path, "a greyscale image")
            is_deep_png = image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16
            rgb = _read_deep_png(path) if is_deep_png else _convert_to_rgb(image)
        except (OSError, SyntaxError, ValueError, cv2.error) as error:
            raise make_truncation_error(path) from error
    icc_profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
    return ArraySource(rgb, str(image.format).lower(), icc_profile)


def _convert_to_rgb(image: "Image") -> np.ndarray:
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        pixels = np.asarray(band.convert("RGBA" if image.has_transparency_data else "RGB"))
        rgb[top : top + _BAND_ROWS] = composite_on_white(pixels)[..., :3] if image.has_transparency_data else pixels
    return rgb


def _read_deep_png(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly black for 10- or 12-bit samples."""
    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("the PNG cannot be decoded")
    pixels = convert_to_uint8(samples, estimate_significant_bits([samples[::4, ::4]], 16))
    return cv2.cvtColor(composite_on_white(pixels) if pixels.shape[2] == 4 else pixels, cv2.COLOR_BGRA2RGB)
