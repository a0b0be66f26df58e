"""OME-Zarr (NGFF 0.1 to 0.5) directories, including the layout of bioformats2raw."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import zarr

from gpudcis.errors import SlideError
from gpudcis.slides.base import (
    PARSING_ERRORS,
    CorruptTileError,
    Level,
    TileSource,
    check_segment_size,
    make_multiple_scans_error,
    make_stain_error,
    make_truncation_error,
)
from gpudcis.slides.formats.level_scale import MIN_LEVEL_RATIO, infer_level_scale
from gpudcis.slides.formats.samples import composite_on_white, convert_to_uint8, estimate_significant_bits, sample_tiles
from gpudcis.slides.formats.tiff_layout import ASSOCIATED_IMAGE_NAME
from gpudcis.slides.pixel_size import UNITS_UM, PixelSize, parse_pixel_size
from gpudcis.utils.geometry import ceil_divide

_MIN_TILE_SIDE = 512
"""Each read costs about a millisecond in zarr itself, so small chunks are read several at a time."""
_RGB_COLORS = ["FF0000", "00FF00", "0000FF"]


class _Image(NamedTuple):
    arrays: list[Any]
    """One `zarr.Array` per level, from the finest."""
    axes: list[str]
    scales: list[np.ndarray]
    """The (y, x) pixel size of each level, in the units of the axes."""
    mpp: PixelSize | None
    channel_colors: list[str]

    def get_plane_shape(self, sizes: tuple[int, ...]) -> tuple[int, int]:
        return sizes[self.axes.index("y")], sizes[self.axes.index("x")]


class OmeZarrSource(TileSource):
    """The image in the directory `path`. Raises `SlideError` unless it holds exactly one RGB scan."""

    format = "ome-zarr"

    def __init__(self, path: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._load(path, _select_scan(path))
        except (*PARSING_ERRORS, FileNotFoundError) as error:
            raise make_truncation_error(path) from error

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        samples = self._read_samples(level, row, column)
        if samples is None:
            return None
        rgb = convert_to_uint8(samples, self._bits)
        if self._arrays[level].fill_value or rgb.min():
            return rgb
        # A chunk that is not stored reads as 0, in all channels or, if each has its own chunks, in some.
        chunk_height, chunk_width = (self._arrays[level].chunks[self._axes.index(axis)] for axis in "yx")
        row_maxima = np.maximum.reduceat(rgb, range(0, rgb.shape[0], chunk_height), axis=0)
        has_data = np.maximum.reduceat(row_maxima, range(0, rgb.shape[1], chunk_width), axis=1) > 0
        if has_data.all():
            return rgb
        if (has_data != has_data[..., :1]).any():
            raise CorruptTileError("one colour channel is empty")
        alpha = (has_data[..., 0] * np.uint8(255)).repeat(chunk_height, axis=0).repeat(chunk_width, axis=1)
        return composite_on_white(np.dstack([rgb, alpha[: rgb.shape[0], : rgb.shape[1]]]))

    def _load(self, path: Path, image: _Image) -> None:
        sizes = dict(zip(image.axes, image.arrays[0].shape, strict=True))
        if sizes.get("c", 1) != 3:
            description = f"an image of {sizes['c']} channels" if sizes.get("c", 1) > 1 else "a greyscale image"
            raise make_stain_error(path, description)
        if (scan_count := int(np.prod([size for axis, size in sizes.items() if axis not in "czyx"]))) > 1:
            raise make_multiple_scans_error(path, scan_count)
        if (dtype := image.arrays[0].dtype).kind != "u" or dtype.itemsize > 2:
            raise SlideError(f"{path}: its pixels are {dtype}, not 8- or 16-bit RGB: export it as RGB")
        self.mpp, self.focal_plane_count, self._axes = image.mpp, sizes.get("z", 1), image.axes
        is_permuted = sorted(image.channel_colors) == sorted(_RGB_COLORS)
        self._channels = [image.channel_colors.index(color) for color in _RGB_COLORS] if is_permuted else [0, 1, 2]
        self.levels, self._arrays = [], []
        for array, stated_scale in zip(image.arrays, image.scales, strict=True):
            shape, chunk_shape = image.get_plane_shape(array.shape), image.get_plane_shape(array.chunks)
            check_segment_size(path, chunk_shape[0] * chunk_shape[1])
            scale: tuple[float, float] | None = (1.0, 1.0)
            if self.levels:
                scale = infer_level_scale(
                    self.levels[0].shape, shape, chunk_shape, stated_scale[1] / image.scales[0][1]
                )
            if scale and (not self.levels or scale[0] > self.levels[-1].scale[0]):
                height, width = (side * ceil_divide(_MIN_TILE_SIDE, side) for side in chunk_shape)
                self.levels.append(Level(shape, scale, (height, width)))
                self._arrays.append(array)
        self._bits = 8
        if dtype.itemsize == 2:
            is_present = np.ones(self.levels[0].grid_shape, bool)
            self._bits = estimate_significant_bits(sample_tiles(partial(self._read_samples, 0), is_present), 16)

    def _read_samples(self, level: int, row: int, column: int) -> np.ndarray | None:
        array, box = self._arrays[level], self.levels[level].get_visible_box(row, column)
        slices = {"c": slice(None), "y": slice(box.top, box.bottom), "x": slice(box.left, box.right)}
        selection = tuple(slices.get(axis, size // 2) for axis, size in zip(self._axes, array.shape, strict=True))
        try:
            samples = array[selection]
        except Exception as error:  # Each compressor has its own exception type.
            raise CorruptTileError(str(error)) from error
        if samples.min() == samples.max() == (array.fill_value or 0):
            return None
        axes = [axis for axis in self._axes if axis in slices]
        planes = samples.astype(samples.dtype.newbyteorder("="), copy=False).transpose(
            [axes.index(name) for name in "cyx"]
        )
        return cv2.merge([planes[channel] for channel in self._channels])


def _select_scan(path: Path) -> _Image:
    root = zarr.open(path, mode="r")
    groups = [root] if isinstance(root, zarr.Group) else []
    if groups and "multiscales" not in _get_metadata(root):
        groups = [group for _, group in sorted(groups[0].groups(), key=lambda member: member[0])]
    images = [
        _read_image(group)
        for group in groups
        for multiscale in _get_metadata(group).get("multiscales", [])[:1]
        if not ASSOCIATED_IMAGE_NAME.search(multiscale.get("name") or "")
    ]
    if not images:
        raise SlideError(f"{path}: is Zarr without an OME multiscale image: export the slide as OME-Zarr or OME-TIFF")
    scan = max(images, key=lambda image: image.arrays[0].size)

    def is_scan(image: _Image) -> bool:
        if image.mpp and scan.mpp:
            return image.mpp[0] < MIN_LEVEL_RATIO * scan.mpp[0]
        return len(image.arrays) > 1 and image.arrays[0].size >= scan.arrays[0].size / 16

    if (scan_count := 1 + sum(is_scan(image) for image in images if image is not scan)) > 1:
        raise make_multiple_scans_error(path, scan_count)
    return scan


def _get_metadata(group: Any) -> dict[str, Any]:
    attributes = dict(group.attrs)
    return attributes.get("ome", attributes)


def _read_image(group: Any) -> _Image:
    metadata = _get_metadata(group)
    multiscale = metadata["multiscales"][0]
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    names = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in axes]
    plane_axes = [names.index("y"), names.index("x")]

    def read_scale(owner: dict[str, Any]) -> np.ndarray:
        steps = [step["scale"] for step in owner.get("coordinateTransformations", []) if step["type"] == "scale"]
        return np.prod([np.ones(len(axes)), *steps], axis=0)[plane_axes]

    scales = [read_scale(dataset) * read_scale(multiscale) for dataset in multiscale["datasets"]]
    size_y, size_x = scales[0] * [UNITS_UM.get(axes[axis].get("unit", ""), 0) for axis in plane_axes]
    colors = [str(channel.get("color")).upper() for channel in metadata.get("omero", {}).get("channels", [])]
    arrays = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    return _Image(arrays, names, scales, parse_pixel_size(size_x, size_y), colors)
