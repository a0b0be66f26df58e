"""The whole-slide images of a result: the tissue map, the overview and the overlay."""

import struct
import zlib
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import shapely
import simplejpeg
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, putchunk

from gpudcis.annotations.annotation import get_class_color
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.result import DisplayClass, ResultImages
from gpudcis.slides.info import SlideInfo

TISSUE_FILE, OVERVIEW_FILE, OVERLAY_FILE, CROP_FILE = "tissue.png", "overview.jpg", "overlay.jpg", "region-{}.jpg"
MARGIN_INK_FILE = "margin-ink.png"
TISSUE_COLORS = {
    DisplayClass.GLASS: (255, 255, 255),
    DisplayClass.EPITHELIUM: (0, 158, 115),
    DisplayClass.OTHER: (240, 228, 170),
    DisplayClass.EXCLUDED: (40, 40, 40),
}
_MIN_OVERVIEW_SIDE, _MAX_OVERVIEW_SIDE = 1024, 3072
_SUBPIXEL_BITS = 4


@dataclass(frozen=True, kw_only=True)
class StoredImages(ResultImages):
    """Loaded images with their JPEG files, since encoding again loses quality and the slide may be missing."""

    overview_jpeg: bytes
    crop_jpegs: dict[str, bytes]
    """By file name."""


def encode_jpeg(rgb: np.ndarray) -> bytes:
    """Encode a uint8 (height, width, 3) image."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality=85, colorsubsampling="420", fastdct=True)


def encode_tissue_png(tissue: np.ndarray, opacities: bytes | None = None) -> bytes:
    """Encode a map of `DisplayClass` values as a palette PNG. `opacities` holds the alpha of each value."""
    # Pillow's encoder holds the GIL, for 0.1 s on a whole slide; NumPy and zlib release it.
    height, width = tissue.shape
    padded = np.ascontiguousarray(np.pad(tissue, ((0, 0), (0, -width % 4))) if width % 4 else tissue)
    # The product gathers four 2-bit pixels in its top byte, the first pixel highest.
    packed = (padded.view("<u4") * np.uint32(0x40100401)).view(np.uint8)[:, 3::4]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 2, 3, 0, 0, 0),  # 2 bits, palette
        b"PLTE": bytes(channel for value in DisplayClass for channel in TISSUE_COLORS[value]),
        **({b"tRNS": opacities} if opacities else {}),
        b"IDAT": zlib.compress(np.pad(packed, ((0, 0), (1, 0))).data, 1),  # each row starts with filter type 0
        b"IEND": b"",
    }
    buffer = BytesIO()
    buffer.write(b"\x89PNG\r\n\x1a\n")
    for name, content in chunks.items():
        putchunk(buffer, name, content)
    return buffer.getvalue()


def encode_mask_png(mask: np.ndarray) -> bytes:
    """Encode a boolean (height, width) mask with one bit per pixel."""
    Image.fromarray(mask).save(buffer := BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def resize_image(image: np.ndarray, longer_side: int, interpolation: int) -> np.ndarray:
    """Resize `image` to `longer_side` pixels along its longer side, with an OpenCV `interpolation`."""
    height, width = image.shape[:2]
    scale = longer_side / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return image if scale == 1 else cv2.resize(image, size, interpolation=interpolation)


def fit_overview(overview: np.ndarray, reader: LazySlideReader) -> np.ndarray:
    """Return `overview` at screen size: downsampled for a large slide, read again from `reader` for a small one."""
    if max(overview.shape) < _MIN_OVERVIEW_SIDE:
        extent_um = get_extent_um(reader.info)
        mpp = reader.select_mpp(extent_um.max(), 2 * _MIN_OVERVIEW_SIDE)
        width, height = np.maximum((extent_um / mpp).round(), 1).astype(int).tolist()
        finer_overview = reader.read_region(mpp, 0, 0, height, width)
        return overview if finer_overview is None else finer_overview
    while max(overview.shape) > _MAX_OVERVIEW_SIDE:
        # Down to half size, linear interpolation skips no pixel and is several times faster than INTER_AREA.
        overview = resize_image(overview, max(_MAX_OVERVIEW_SIDE, max(overview.shape) // 2), cv2.INTER_LINEAR)
    return overview


def draw_overlay(overview: np.ndarray, info: SlideInfo, regions: RankedRegions) -> bytes:
    """Return a JPEG of `overview` with every outline; flagged ones are thicker and drawn last."""
    image = resize_image(overview, max(_MIN_OVERVIEW_SIDE, *overview.shape), cv2.INTER_CUBIC).copy()
    rings, region_indices = regions.get_rings_um(slice(None))
    pixel_um = get_extent_um(info) / image.shape[1::-1]
    rings = shapely.remove_repeated_points(rings, np.minimum(2 * pixel_um.min(), shapely.length(rings) / 12))
    points = ((shapely.get_coordinates(rings) / pixel_um - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    polylines: dict[str, list[np.ndarray]] = {"Benign": [], "Invasive": [], "DCIS": []}
    for index, ring in zip(region_indices, np.split(points, shapely.get_num_points(rings).cumsum())[:-1], strict=True):
        polylines[regions.class_names[index]].append(ring)
    for class_name, class_polylines in polylines.items():
        # A border keeps a line visible on tissue of its own color, and distinguishes the flags without their hues.
        borders = {"Benign": [], "Invasive": [((0, 0, 0), 5)], "DCIS": [((255, 255, 255), 5)]}[class_name]
        for color, thickness in [*borders, (get_class_color(class_name), 2 if borders else 1)]:
            cv2.polylines(image, class_polylines, False, color, thickness, cv2.LINE_8, _SUBPIXEL_BITS)
    return encode_jpeg(image)


def load_images(directory: Path) -> StoredImages | None:
    """Load the images of the result in `directory`; None if it has no tissue map."""
    if not (directory / TISSUE_FILE).exists():
        return None
    overview_jpeg = (directory / OVERVIEW_FILE).read_bytes()
    crop_jpegs = {path.name: path.read_bytes() for path in directory.glob(CROP_FILE.format("*"))}
    ink_path = directory / MARGIN_INK_FILE
    return StoredImages(
        read_png(directory / TISSUE_FILE),
        simplejpeg.decode_jpeg(overview_jpeg),
        margin_ink=read_png(ink_path).astype(bool) if ink_path.exists() else None,
        overview_jpeg=overview_jpeg,
        crop_jpegs=crop_jpegs,
    )


def read_png(path: Path) -> np.ndarray:
    """Return the stored values of a one-channel PNG."""
    # `Image.open` would reject the map of a large slide as a decompression bomb.
    with PngImageFile(path) as image:
        return np.array(image)


def read_jpeg(path: Path) -> np.ndarray:
    """Return a JPEG as uint8 (height, width, 3) RGB."""
    return simplejpeg.decode_jpeg(path.read_bytes())
