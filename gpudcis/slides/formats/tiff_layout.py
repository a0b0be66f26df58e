"""Which of a TIFF's images is the scan, which are its reduced levels, and what size its pixels are."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from defusedxml import ElementTree

from gpudcis.errors import SlideError
from gpudcis.slides.base import make_multiple_scans_error, make_stain_error
from gpudcis.slides.formats.level_scale import MIN_LEVEL_RATIO, infer_level_scale, is_downsampled_shape
from gpudcis.slides.pixel_size import UNITS_UM, PixelSize, is_plausible_size, parse_pixel_size

ASSOCIATED_IMAGE_NAME = re.compile(r"(?i)(^|\s)(label|macro|overview|thumbnail)( image)?$")
_ASSOCIATED_IMAGE_DESCRIPTION = re.compile(r"(?im)^(label|macro)\b")
_MAX_ASSOCIATED_IMAGE_PIXELS = 4_000_000
"""A smaller image with no name and no pixel size is taken for a label or a macro photograph."""
_RESOLUTION_UNITS_UM = {2: 25400, 3: 1e4, 4: 1e3, 5: 1}

# tifffile would log its own complaints about a damaged file before the one-line error.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

type Series = Any
"""A `tifffile.TiffPageSeries`: the pages of one image at one resolution."""


class TiffLayout(NamedTuple):
    """The scan in a TIFF file."""

    pages: list[list[Any]]
    """For each level from the finest: one page, or one each for red, green and blue."""
    scales: list[tuple[float, float]]
    focal_plane_count: int
    mpp: PixelSize | None
    mpp_source: str
    declared_bits: int


def find_layout(path: Path, tiff: tifffile.TiffFile) -> TiffLayout:
    """Return the layout of `tiff`, the file at `path`. Raises `SlideError` unless it holds exactly one colour scan."""
    images = [
        (level, ome_pixels)
        for series, ome_pixels in zip(tiff.series, _match_ome_pixels(tiff), strict=True)
        for level in series.levels
        if not _ASSOCIATED_IMAGE_DESCRIPTION.search(level.keyframe.description)
        and not ASSOCIATED_IMAGE_NAME.search(series.name)
    ]
    if not images:
        raise SlideError(f"{path}: holds only a label or an overview, and no scan")
    images.sort(key=lambda image: -_get_area(image[0]))
    scan, scan_pixels = images[0]
    mpp, mpp_source = _read_pixel_size(tiff, scan.keyframe, scan_pixels)
    levels, scales, scan_count = [scan], [(1.0, 1.0)], 1
    for image, ome_pixels in images[1:]:
        size = None if ome_pixels is scan_pixels else _parse_ome_size(ome_pixels)
        is_as_fine = bool(size and mpp and size[0] < MIN_LEVEL_RATIO * mpp[0])
        scale = None if is_as_fine else _infer_scale(tiff, scan, image)
        page = image.keyframe
        if scale:
            is_alike = image.axes == scan.axes and page.is_tiled == scan.keyframe.is_tiled
            if is_alike and (page.is_tiled or page.is_reduced) and scale[0] > scales[-1][0]:
                levels.append(image)
                scales.append(scale)
        elif not page.is_reduced and (is_as_fine or not is_downsampled_shape(_get_shape(scan), _get_shape(image))):
            is_large = _get_area(image) >= min(_MAX_ASSOCIATED_IMAGE_PIXELS, _get_area(scan) / 2)
            scan_count += is_as_fine if size and mpp else is_large
    if scan_count > 1:
        raise make_multiple_scans_error(path, scan_count)
    return TiffLayout(
        [_select_pages(path, tiff, level) for level in levels],
        scales,
        _get_page_axes(scan).get("Z", 1),
        mpp,
        mpp_source,
        int(scan_pixels.get("SignificantBits", scan.keyframe.bitspersample)),
    )


def _get_shape(image: Series) -> tuple[int, int]:
    return image.keyframe.imagelength, image.keyframe.imagewidth


def _get_area(image: Series) -> int:
    return image.keyframe.imagelength * image.keyframe.imagewidth


def _infer_scale(tiff: tifffile.TiffFile, scan: Series, image: Series) -> tuple[float, float] | None:
    page = image.keyframe
    base_size, size = _parse_tag_size(tiff, scan.keyframe), _parse_tag_size(tiff, page)
    # Strips are never padded, which a tile larger than the image expresses.
    tile_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.imagelength + 1, page.imagewidth + 1)
    stated_ratio = size[0] / base_size[0] if size and base_size and page.is_tiled else None
    return infer_level_scale(_get_shape(scan), _get_shape(image), tile_shape, stated_ratio)


def _get_page_axes(image: Series) -> dict[str, int]:
    """Return the size of each axis along which `image` has several pages."""
    sizes = {axis: size for axis, size in zip(image.axes, image.shape, strict=True) if axis not in image.keyframe.axes}
    # libvips writes a page per channel, and no metadata from which tifffile could name that axis.
    if image.keyframe.samplesperpixel == 1 and sizes in ({"I": 3}, {"Q": 3}):
        return {"C": 3}
    return sizes


def _select_pages(path: Path, tiff: tifffile.TiffFile, image: Series) -> list[Any]:
    """Return the pages that hold the colours of the middle focal plane."""
    sizes = _get_page_axes(image)
    channel_count = sizes.get("C", 1) * image.keyframe.samplesperpixel
    if image.keyframe.photometric != tifffile.PHOTOMETRIC.PALETTE and channel_count < 3:
        raise make_stain_error(path, "a greyscale image")
    if sizes.get("C", 1) > 1 and channel_count != 3:
        raise make_stain_error(path, f"an image of {channel_count} channels")
    if (scan_count := len(image) // (sizes.get("C", 1) * sizes.get("Z", 1))) > 1:
        raise make_multiple_scans_error(path, scan_count)
    indices = np.arange(len(image)).reshape(tuple(sizes.values()))
    plane = indices[tuple(size // 2 if axis == "Z" else slice(None) for axis, size in sizes.items())]
    pages = [image[int(index)] for index in plane.ravel()]
    if any(page is None or page.parent is not tiff for page in pages):
        raise SlideError(f"{path}: some of its colours are missing or in other files: export it as one RGB file")
    return pages


def _match_ome_pixels(tiff: tifffile.TiffFile) -> list[dict[str, str]]:
    """Return the attributes of each series' OME `Pixels` element; empty if it has none."""
    elements = []
    if tiff.is_ome and tiff.series:
        elements = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    matches = []
    for series in tiff.series:
        shape = tuple(map(str, _get_shape(series)))
        match = next((element for element in elements if (element.get("SizeY"), element.get("SizeX")) == shape), None)
        matches.append({} if match is None else match.attrib)
        elements = [element for element in elements if element is not match]
    return matches


def _parse_ome_size(ome_pixels: dict[str, str]) -> PixelSize | None:
    size_x = ome_pixels.get("PhysicalSizeX")
    size = parse_pixel_size(size_x, ome_pixels.get("PhysicalSizeY", size_x))
    unit_x, unit_y = (UNITS_UM.get(ome_pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0) for axis in "XY")
    return parse_pixel_size(size[0] * unit_x, size[1] * unit_y) if size else None


def _parse_tag_size(tiff: tifffile.TiffFile, page: Any) -> PixelSize | None:
    imagej_unit = (tiff.imagej_metadata or {}).get("unit", "")
    unit_um = UNITS_UM.get(imagej_unit) or _RESOLUTION_UNITS_UM.get(page.resolutionunit, 0)
    x, y = (page.tags.valueof(tag, (0, 0)) for tag in ("XResolution", "YResolution"))
    return parse_pixel_size(x[1] / x[0], y[1] / y[0], unit_um) if x[0] and y[0] else None


def _read_pixel_size(tiff: tifffile.TiffFile, page: Any, ome_pixels: dict[str, str]) -> tuple[PixelSize | None, str]:
    """Return the vendor's pixel size or else that of the resolution tags, and the name of its source."""
    aperio = re.search(r"\|\s*MPP\s*=\s*([^|;]+)", page.description)
    vendor_size = _parse_ome_size(ome_pixels) or (parse_pixel_size(aperio[1], aperio[1]) if aperio else None)
    tag_size = _parse_tag_size(tiff, page)
    if vendor_size and (is_plausible_size(vendor_size) or not is_plausible_size(tag_size)):
        return vendor_size, "vendor"
    return tag_size, "tiff-tags"
