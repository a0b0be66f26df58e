"""One level of a DICOM slide: the frames of one optical path and one focal plane, read as a grid of tiles."""

import threading
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached
from pydicom import Dataset

from gpudcis.errors import SlideError
from gpudcis.slides.base import Level, check_segment_size
from gpudcis.slides.formats.codecs import list_downsample_factors
from gpudcis.slides.formats.dicom_instance import DicomInstance, get_first_item
from gpudcis.slides.formats.samples import (
    create_transparent_tile,
    estimate_significant_bits,
    paste_opaque,
    sample_tiles,
)

_FRAME_CACHE_BYTES = 64 << 20
_FRAME_FIELDS = np.dtype(
    [*((name, np.int64) for name in ("y", "x", "plane", "instance", "index", "size")), ("z", float)]
)


def list_optical_path_ids(header: Dataset) -> list[str]:
    """Return the identifiers of the optical paths whose frames the instance may hold, in their stored order."""
    shared = get_first_item(header, "SharedFunctionalGroupsSequence", "OpticalPathIdentificationSequence")
    paths = [shared] if shared else header.get("OpticalPathSequence") or [Dataset()]
    return [str(path.get("OpticalPathIdentifier") or "") for path in paths]


class DicomLevel:
    """The middle focal plane of `optical_path_id` in `instances`, which are files of one shape and of one `scale`.

    Raises `SlideError`, naming `path`, if some of the level's files are missing.
    """

    def __init__(
        self, path: Path, instances: list[DicomInstance], scale: tuple[float, float], optical_path_id: str
    ) -> None:
        self._instances = instances
        frame_shape = instances[0].frame_shape
        check_segment_size(path, frame_shape[0] * frame_shape[1])
        self.level = Level(instances[0].shape, scale, frame_shape)
        tables = [self._list_frames(index, optical_path_id) for index in range(len(instances))]
        self.is_tiled_full = all(is_full for _, is_full in tables)
        frames = np.concatenate([table for table, _ in tables])
        self._frames, self.focal_plane_count = _select_middle_plane(frames)
        row_count, column_count = self.level.grid_shape
        expected_count = max(self.focal_plane_count, 1) * row_count * column_count if self.is_tiled_full else 1
        declared_count = instances[0].header.get("InConcatenationTotalNumber") or 0
        if len(frames) < expected_count or len(instances) < declared_count:
            raise SlideError(f"{path}: some of the slide's files are missing: put them all in one directory")
        self._is_on_grid = not (
            (self._frames["y"] % frame_shape[0]).any() or (self._frames["x"] % frame_shape[1]).any()
        )
        self._frame_indices, self.tile_sizes = self._index_tiles()
        if self._is_on_grid:
            factors = list_downsample_factors(frame_shape, min(instance.max_downsample for instance in instances))
            self.level = Level(self.level.shape, scale, frame_shape, factors)
        # A frame that is off the grid overlaps four tiles.
        cache: LRUCache = LRUCache(max(_FRAME_CACHE_BYTES // (3 * frame_shape[0] * frame_shape[1]), 4))
        self._decode_cached = cached(cache, condition=threading.Condition())(self._decode_frame)

    def estimate_bits(self) -> int:
        """Return the number of significant bits in the level's samples."""
        if self._instances[0].dtype == np.uint8:
            return 8

        def read_samples(row: int, column: int) -> np.ndarray | None:
            frame = self._frames[self._frame_indices[row, column]]
            return self._instances[frame["instance"]].decode_samples(frame["index"])

        declared_bits = int(self._instances[0].header.get("BitsStored") or 16)
        return estimate_significant_bits(sample_tiles(read_samples, self.tile_sizes > 0), declared_bits)

    def read_tile(self, row: int, column: int, downsample: int, bits: int) -> np.ndarray | None:
        """Return a tile as `TileSource.read_tile` does. 16-bit samples have `bits` significant bits."""
        if not self.tile_sizes[row, column]:
            return None
        if self._is_on_grid:
            return self._decode_frame(self._frame_indices[row, column], downsample, bits)
        tile_box, (height, width) = self.level.get_tile_box(row, column), self.level.tile_shape
        tile = create_transparent_tile((height, width))
        first, last = np.searchsorted(self._frames["y"], (tile_box.top - height + 1, tile_box.bottom))
        for index in first + np.flatnonzero(abs(self._frames["x"][first:last] - tile_box.left) < width):
            if (rgb := self._decode_cached(int(index), 1, bits)) is not None:
                paste_opaque(tile, tile_box, rgb, int(self._frames["y"][index]), int(self._frames["x"][index]))
        return tile

    def _decode_frame(self, index: int, downsample: int, bits: int) -> np.ndarray | None:
        frame = self._frames[index]
        return self._instances[frame["instance"]].decode_frame(frame["index"], downsample, bits)

    def _list_frames(self, instance_index: int, optical_path_id: str) -> tuple[np.ndarray, bool]:
        """Return the instance's frames of the optical path, and whether their positions follow from their order."""
        instance = self._instances[instance_index]
        header, path_ids = instance.header, list_optical_path_ids(instance.header)
        frames = np.zeros(instance.frame_count, _FRAME_FIELDS)
        frames["instance"], frames["index"] = instance_index, np.arange(len(frames))
        frames["size"], frames["z"] = instance.frame_sizes, instance.read_z_offsets()
        is_full = header.get("DimensionOrganizationType") == "TILED_FULL"
        if not is_full and (positions := instance.read_positions()) is not None:
            frames["y"], frames["x"] = positions.T
            if (frame_path_ids := instance.read_optical_path_ids()) is not None:
                selected_id = optical_path_id if optical_path_id in frame_path_ids else min(frame_path_ids)
                frames = frames[frame_path_ids == selected_id]
            return frames, False
        # Frames run along rows, then through the focal planes, then through the optical paths.
        row_count, column_count = self.level.grid_shape
        first_index = int(header.get("ConcatenationFrameOffsetNumber") or 0)
        layers, tile_indices = np.divmod(first_index + frames["index"], row_count * column_count)
        frames["y"] = tile_indices // column_count * instance.frame_shape[0]
        frames["x"] = tile_indices % column_count * instance.frame_shape[1]
        layer_count = max(self._count_concatenated_frames(instance) // (row_count * column_count), 1)
        path_count = int(header.get("NumberOfOpticalPaths") or len(path_ids))
        if layer_count % path_count:  # The header also lists the paths of other files.
            frames["plane"] = layers
            return frames, True
        path_indices, frames["plane"] = np.divmod(layers, layer_count // path_count)
        selected_index = path_ids.index(optical_path_id) if optical_path_id in path_ids[:path_count] else 0
        return frames[path_indices == selected_index], True

    def _count_concatenated_frames(self, instance: DicomInstance) -> int:
        if "ConcatenationFrameOffsetNumber" not in instance.header:
            return instance.frame_count
        concatenation_uid = instance.header.get("ConcatenationUID")
        return sum(
            part.frame_count for part in self._instances if part.header.get("ConcatenationUID") == concatenation_uid
        )

    def _index_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each tile, the index of a frame that overlaps it and the size of the largest such frame."""
        grid_shape, (height, width) = self.level.grid_shape, self.level.tile_shape
        frame_indices, tile_sizes = np.zeros((2, *grid_shape), np.int64)
        corners = [(0, 0)] if self._is_on_grid else [(y, x) for y in (0, height - 1) for x in (0, width - 1)]
        for offset_y, offset_x in corners:
            rows, columns = (self._frames["y"] + offset_y) // height, (self._frames["x"] + offset_x) // width
            inside = np.flatnonzero((rows >= 0) & (rows < grid_shape[0]) & (columns >= 0) & (columns < grid_shape[1]))
            frame_indices[rows[inside], columns[inside]] = inside
            np.maximum.at(tile_sizes, (rows[inside], columns[inside]), self._frames["size"][inside])
        return frame_indices, tile_sizes


def _select_middle_plane(frames: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the middle frame at each position, sorted by y, and the largest number of frames at one position.

    Z can follow the focus from frame to frame, so each position is ranked separately and none is left out.
    """
    frames = frames[np.lexsort([frames[field] for field in ("plane", "z", "x", "y")])]
    is_first = np.ones(len(frames), bool)
    is_first[1:] = (np.diff(frames["y"]) != 0) | (np.diff(frames["x"]) != 0)
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=len(frames))
    plane_count = int(counts.max(initial=1))
    return frames[starts + plane_count // 2 * counts // plane_count], plane_count
