"""Reading a lesion's pixels: a cropped patch, or the bounding box of its outline in a mammogram."""

import math
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom.misc import is_dicom

from gpudcis.errors import InputError
from gpudcis.utils.tables import Row

MAX_PIXELS = 64_000_000
MIN_SIDE = 16
OUTLINE_TOLERANCE_PX = 8  # a drawn outline can overshoot the image border
COLOR_TOLERANCE = 0.02
_OUTLINE_COLUMNS = ("lw_x_points", "lw_y_points")


def has_image_columns(row: Row) -> bool:
    """Return whether the row has the columns of a patch index or of an outlines table."""
    return "file" in row or {"image_filename", *_OUTLINE_COLUMNS} <= row.keys()


def resolve_image_path(row: Row) -> Path:
    """Return the path of the row's image. Raises `InputError` if the column or the file is missing."""
    if not has_image_columns(row):
        raise InputError(
            f"{row.path}: needs the column file, or BCDR's image_filename, {' and '.join(_OUTLINE_COLUMNS)}"
        )
    name = row["file" if "file" in row else "image_filename"]
    path = row.path.parent / name.replace("\\", "/")
    if not path.is_file():
        raise row.make_error(f"the image {name!r} is missing; give its path relative to the table")
    return path


def read_patch(row: Row) -> tuple[np.ndarray, int]:
    """Return the lesion's float64 grey values, from 0 to 1 over the file's full range, and the file's bit depth.

    Raises `InputError` for an unreadable, coloured or constant image, or an outline outside it.
    """
    path = resolve_image_path(row)
    try:
        pixels, bits = _read_image(path)
    except Exception as error:  # each codec has exceptions of its own
        raise row.make_error(f"cannot read {path.name!r}: {' '.join(str(error).split())}") from error
    if "file" not in row:
        pixels = pixels[
            _parse_outline_range(row, "lw_y_points", pixels.shape[0]),
            _parse_outline_range(row, "lw_x_points", pixels.shape[1]),
        ]
    patch = pixels / (2**bits - 1)
    if patch.ndim == 3:
        if np.ptp(patch, axis=2).max() > COLOR_TOLERANCE:
            raise row.make_error(
                f"{path.name!r} has colour on the lesion; use the grey mammogram, with nothing drawn on it"
            )
        patch = patch[..., 0]
    if min(patch.shape) < 2 or np.ptp(patch) == 0:
        raise row.make_error(
            f"the lesion's patch in {path.name!r} is blank or one pixel wide; check the image and outline"
        )
    if min(patch.shape) < MIN_SIDE:
        patch = cv2.resize(patch, (max(patch.shape[1], MIN_SIDE), max(patch.shape[0], MIN_SIDE)))
    return patch, bits


def _read_image(path: Path) -> tuple[np.ndarray, int]:
    if path.suffix.lower() in (".tif", ".tiff"):
        return _read_tiff(path)
    return _read_dicom(path) if is_dicom(path) or path.suffix.lower() == ".dcm" else _read_with_pillow(path)


def _read_dicom(path: Path) -> tuple[np.ndarray, int]:
    """Apply the modality LUT and invert MONOCHROME1. The VOI LUT is a display setting, so it is not applied."""
    dataset = pydicom.dcmread(path)
    if "PixelData" not in dataset:
        raise ValueError("it has no pixel data; it is truncated, or not an image")
    photometric, frame_count = dataset.PhotometricInterpretation, int(dataset.get("NumberOfFrames") or 1)
    if photometric not in ("MONOCHROME1", "MONOCHROME2") or frame_count != 1:
        raise ValueError(f"it has {frame_count} {photometric} frame(s); use a single-frame monochrome mammogram")
    _check_size(dataset.Rows * dataset.Columns)
    if dataset.file_meta.TransferSyntaxUID in pydicom.uid.JPEGTransferSyntaxes:
        # pydicom decodes lossless and 12-bit JPEG, both common in mammography, only with a further plugin.
        stored = imagecodecs.jpeg8_decode(next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)))
        unused_bits = 8 * stored.itemsize - dataset.BitsStored
        stored = (stored << unused_bits).view(f"{'i' if dataset.PixelRepresentation else 'u'}{stored.itemsize}")
        stored >>= unused_bits
    else:
        stored = dataset.pixel_array
    pixels = pydicom.pixels.apply_modality_lut(stored, dataset)
    if dataset.get("ModalityLUTSequence"):
        bits = int(dataset.ModalityLUTSequence[0].LUTDescriptor[2])
    else:
        slope = abs(float(dataset.get("RescaleSlope") or 1))
        bits = min(dataset.BitsStored + math.ceil(math.log2(max(slope, 1))), 16)
    return (2.0**bits - 1 - pixels if photometric == "MONOCHROME1" else pixels), bits


def _read_tiff(path: Path) -> tuple[np.ndarray, int]:
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        _check_size(page.imagewidth * page.imagelength)
        photometric = tifffile.PHOTOMETRIC(page.photometric).name
        if photometric not in ("MINISBLACK", "MINISWHITE", "RGB") or page.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"its pixels are {photometric} {page.dtype}; save it as 8 to 16 bit grey")
        pixels, bits = page.asarray(), page.bitspersample
        if "S" in page.axes:
            pixels = np.moveaxis(pixels, page.axes.index("S"), -1)[..., : 3 if photometric == "RGB" else 1]
    return (2**bits - 1 - pixels if photometric == "MINISWHITE" else pixels), bits


def _read_with_pillow(path: Path) -> tuple[np.ndarray, int]:
    with Image.open(path, formats=("PNG", "JPEG", "BMP")) as image:
        _check_size(image.width * image.height)
        if image.mode == "I;16":
            return np.asarray(image), 16
        return np.asarray(image if image.mode == "L" else image.convert("RGB")), 8


def _check_size(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"it has {pixel_count:,} pixels (limit {MAX_PIXELS:,})")


def _parse_outline_range(row: Row, column: str, size: int) -> slice:
    try:
        points = np.array(row[column].split(), float)
        first, last = round(points.min()), round(points.max())
    except (ValueError, OverflowError) as error:
        raise row.make_error(f"{column} must hold the outline's pixel coordinates, separated by spaces") from error
    if first < -OUTLINE_TOLERANCE_PX or last >= size + OUTLINE_TOLERANCE_PX:
        raise row.make_error(
            f"{column} runs from {first} to {last}, outside the image's {size} pixels; was it resized?"
        )
    return slice(max(first, 0), max(last + 1, 0))
