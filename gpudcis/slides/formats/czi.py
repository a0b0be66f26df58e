"""Zeiss CZI through czifile, for the files that OpenSlide refuses, such as those with JPEG XR compression."""

import logging
import math
import threading
from contextlib import ExitStack
from pathlib import Path

import czifile
import numpy as np
from cachetools import LRUCache, cached
from defusedxml import ElementTree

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
from gpudcis.slides.formats.samples import (
    convert_to_uint8,
    create_transparent_tile,
    estimate_significant_bits,
    paste_opaque,
    sample_tiles,
)
from gpudcis.slides.pixel_size import parse_pixel_size
from gpudcis.utils.geometry import Box

_TILE_SIDE = 1024
_SUBBLOCK_CACHE_BYTES = 256 << 20
_MAX_UNCOVERED_FRACTION = 0.01
"""Rounding leaves thin gaps between reduced subblocks. A larger gap over scanned area is a lost subblock."""

logging.getLogger("czifile").addHandler(logging.NullHandler())


class CziSource(TileSource):
    """The CZI file at `path`, with all its scenes in one frame whose origin is their top left corner.

    Raises `SlideError` if the file is truncated, or is not one colour scan.
    """

    format = "zeiss"

    def __init__(self, path: Path) -> None:
        with ExitStack() as files:
            try:
                self._czi = files.enter_context(czifile.CziFile(path))
                self._czi.set_lock(True)
                self._load(path)
            except PARSING_ERRORS as error:
                raise make_truncation_error(path) from error
            self._files = files.pop_all()
        # Subblocks are not aligned with tiles, so each is needed for several.
        subblock_bytes = 3 * max(math.prod(entry.stored_shape[:-1]) for entry in self._entries)
        cache: LRUCache = LRUCache(max(_SUBBLOCK_CACHE_BYTES // subblock_bytes, 4))
        self._decode_cached = cached(cache, condition=threading.Condition())(self._decode_rgb)

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        factor, tile_box = int(self.levels[level].scale[0]), self.levels[level].get_visible_box(row, column)
        top, left, bottom, right = (edge * factor for edge in tile_box)
        overlaps = (self._boxes[:, :2] < (bottom, right)).all(axis=1) & (self._boxes[:, 2:] > (top, left)).all(axis=1)
        scanned = overlaps & (self._factors == 1)
        if not scanned.any():
            return None
        tile, is_scanned = create_transparent_tile(tile_box.shape), np.zeros(tile_box.shape, bool)
        for scene in np.unique(self._scenes[scanned]):
            # A reduced subblock has background around its scene, which must not cover another scene.
            layer, in_scene = create_transparent_tile(tile_box.shape), self._scenes == scene
            for index in np.flatnonzero(overlaps & in_scene & (self._factors == factor)).tolist():
                y, x = (self._boxes[index, :2] / factor).round().astype(int).tolist()
                paste_opaque(layer, tile_box, self._decode_cached(index), y, x)
            scene_mask = np.zeros(tile_box.shape, bool)
            for edges in (self._boxes[scanned & in_scene] / factor).round().astype(int).tolist():
                scene_mask[Box(*edges).clip(tile_box).get_slices_within(tile_box)] = True
            np.copyto(tile.view(np.uint32)[..., 0], layer.view(np.uint32)[..., 0], where=scene_mask)
            is_scanned |= scene_mask
        if np.mean(is_scanned & (tile[..., 3] == 0)) > _MAX_UNCOVERED_FRACTION:
            raise CorruptTileError("an absent subblock")
        return tile

    def close(self) -> None:
        self._files.close()

    def _load(self, path: Path) -> None:
        if not 0 < self._czi.header.directory_position < path.stat().st_size or self._czi.header.update_pending:
            raise make_truncation_error(path)
        self._entries = self._select_entries(path)
        starts, sizes, stored_sizes = (
            np.array([[getattr(entry, field)[entry.dims.index(axis)] for axis in "YX"] for entry in self._entries])
            for field in ("start", "shape", "stored_shape")
        )
        check_segment_size(path, int(stored_sizes.prod(axis=1).max()))
        self._factors = (sizes.max(axis=1) / stored_sizes.max(axis=1)).round().astype(int)
        self._scenes = np.array([entry.scene_index for entry in self._entries])
        is_base = self._factors == 1
        self._boxes = np.hstack([starts, starts + sizes]) - np.tile(starts[is_base].min(axis=0), 2)
        height, width = self._boxes[is_base, 2:].max(axis=0).tolist()
        factor_sets = [set(self._factors[self._scenes == scene].tolist()) for scene in np.unique(self._scenes[is_base])]
        self.levels = [
            Level((max(height // factor, 1), max(width // factor, 1)), (factor, factor), (_TILE_SIDE, _TILE_SIDE))
            for factor in sorted(set.intersection(*factor_sets))
        ]
        metadata = ElementTree.fromstring(self._czi.metadata() or "<ImageDocument/>")
        size_x, size_y = (metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY")
        self.mpp = parse_pixel_size(size_x, size_y, 1e6)
        self._bits = 8
        if self._entries[0].dtype.itemsize == 2:
            subblocks = sample_tiles(lambda _, index: self._decode_samples(index), is_base[None])
            self._bits = estimate_significant_bits(subblocks, 16)

    def _select_entries(self, path: Path) -> list[czifile.CziDirectoryEntryDV]:
        """Return the subblocks of the middle focal plane, in the order in which they are painted."""
        entries = sorted(self._czi.subblock_directory, key=lambda entry: entry.mosaic_index)
        coordinates = [dict(zip(entry.dims, entry.start, strict=True)) for entry in entries]
        values = {axis: sorted({start.get(axis, 0) for start in coordinates}) for axis in "CZTRIHV"}
        if len(values["C"]) > 1:
            raise make_stain_error(path, f"an image of {len(values['C'])} channels")
        if entries[0].pixel_type.samples < 3:
            raise make_stain_error(path, "a greyscale image")
        if entries[0].dtype.kind != "u":
            raise SlideError(f"{path}: its pixels are {entries[0].dtype}, not 8- or 16-bit RGB: export it as RGB")
        if (scan_count := math.prod(len(values[axis]) for axis in "TRIHV")) > 1:
            raise make_multiple_scans_error(path, scan_count)
        self.focal_plane_count = len(values["Z"])
        middle = values["Z"][self.focal_plane_count // 2]
        return [entry for entry, start in zip(entries, coordinates, strict=True) if start.get("Z", 0) == middle]

    def _decode_samples(self, index: int) -> np.ndarray:
        try:
            subblock = self._entries[index].read_segment_data(self._czi)
            if not isinstance(subblock, czifile.CziSubBlockSegmentData):
                raise CorruptTileError("a deleted subblock")
            samples = subblock.data()
            return samples.reshape(samples.shape[-3:])[..., :3]
        except PARSING_ERRORS as error:
            raise CorruptTileError(str(error)) from error

    def _decode_rgb(self, index: int) -> np.ndarray:
        return convert_to_uint8(self._decode_samples(index), self._bits)
