"""Opening a slide: selecting its decoder, and validating its pixel size and extent."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.kernels.device import CPU, Device
from gpudcis.slides.base import TileSource
from gpudcis.slides.color_profile import build_srgb_table
from gpudcis.slides.decoders.registry import select_decoder
from gpudcis.slides.discovery import find_slides, is_zarr
from gpudcis.slides.formats.image import ArraySource
from gpudcis.slides.info import SlideInfo
from gpudcis.slides.pixel_size import MAX_RELIABLE_MPP, resolve_pixel_size
from gpudcis.slides.slide import HostReader, PyramidSlide, RegionReader
from gpudcis.slides.tile_cache import TileCache

MAX_SIDE_MM = 160
MAX_AREA_MM2 = 10_000
"""Over twice a double-width slide of 75 × 50 mm."""

DEFAULT_SETTINGS = ReadingSettings()
ARRAY_PATH = Path("array")


def open_slide(
    path: Path | str | np.ndarray,
    *,
    mpp: float | None = None,
    default_mpp: float | None = None,
    device: Device = CPU,
    settings: ReadingSettings = DEFAULT_SETTINGS,
) -> PyramidSlide:
    """Open the slide at `path`, or a uint8 (height, width, 3) RGB array in its place, to be read on `device`.

    `mpp`, in µm per pixel, overrides the file's value. `default_mpp` is used only if the file has no usable value.
    Raises `SlideError` if the file cannot be decoded, `default_mpp` contradicts it, or its pixel size or extent is
    outside the limits.
    """
    with ExitStack() as on_failure:
        if isinstance(path, np.ndarray):
            tile_cache, reader = _open_array(path, device)
            path = ARRAY_PATH
        else:
            path = Path(path)
            tile_cache, reader = select_decoder(_resolve_slide_path(path), device, settings.decoder)
        on_failure.callback(tile_cache.close)
        on_failure.callback(reader.close)
        info = _build_info(path, tile_cache.source, mpp, default_mpp)
        color_table, warnings = None, list(tile_cache.source.warnings)
        if settings.apply_icc_profile and (icc_profile := tile_cache.source.icc_profile):
            try:
                color_table = build_srgb_table(bytes(icc_profile))
            except ValueError:
                warnings.append("The embedded ICC profile is not a valid RGB profile; the colours were used as stored.")
        slide = PyramidSlide(path, info, device, tile_cache, reader, color_table)
        slide.warnings += warnings
        if (plane_count := tile_cache.source.focal_plane_count) > 1:
            slide.warnings.append(f"The scan has {plane_count} focal planes; the middle one was analysed.")
        if max(info.mpp) > MAX_RELIABLE_MPP:
            slide.warnings.append(
                f"The scan is coarse ({max(info.mpp):.3g} µm/px): "
                f"past {MAX_RELIABLE_MPP} µm/px, scores are less reliable."
            )
        on_failure.pop_all()
    return slide


def create_array_slide(rgb: np.ndarray, mpp: float, device: Device = CPU) -> PyramidSlide:
    """Return a slide whose level 0 is `rgb`, uint8 of shape (height, width, 3), at `mpp` µm per pixel."""
    info = SlideInfo(rgb.shape[1], rgb.shape[0], (mpp, mpp), "override", "array")
    return PyramidSlide(ARRAY_PATH, info, device, *_open_array(rgb, device))


def _open_array(rgb: np.ndarray, device: Device) -> tuple[TileCache, RegionReader]:
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise SlideError(f"an array of {rgb.dtype} {rgb.shape} is not a slide: give uint8 (height, width, 3)")
    tile_cache = TileCache(ArraySource(rgb))
    return tile_cache, HostReader("array", tile_cache, device)


def _resolve_slide_path(path: Path) -> Path:
    """A directory resolves to the one slide in it, such as a DICOM series."""
    if not path.is_dir() or is_zarr(path):
        return path
    slides = find_slides(path)
    if len(slides) != 1:
        raise SlideError(f"{path}: is a directory of {len(slides)} slides: name one slide")
    return slides[0]


def _build_info(path: Path, source: TileSource, mpp_override: float | None, default_mpp: float | None) -> SlideInfo:
    mpp, is_stated = resolve_pixel_size(path, source.mpp, mpp_override, default_mpp)
    height, width = source.levels[0].shape
    width_mm, height_mm = width * mpp[0] / 1000, height * mpp[1] / 1000
    if max(width_mm, height_mm) > MAX_SIDE_MM or width_mm * height_mm > MAX_AREA_MM2:
        raise SlideError(
            f"{path}: {width_mm:.0f} × {height_mm:.0f} mm is past the limit of {MAX_SIDE_MM} mm a side and "
            f"{MAX_AREA_MM2:,} mm²: check the pixel size (--mpp), or export the slide in parts"
        )
    mpp_source = source.mpp_source if is_stated else "override"
    return SlideInfo(width, height, mpp, mpp_source, source.format, source.bounds_origin)
