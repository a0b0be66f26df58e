"""DICOM whole-slide images: a series of files, each a level or a part of one."""

import warnings
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.errors import BytesLengthException, InvalidDicomError

from gpudcis.errors import SlideError
from gpudcis.slides.base import (
    PARSING_ERRORS,
    CorruptTileError,
    TileSource,
    make_multiple_scans_error,
    make_stain_error,
    make_truncation_error,
)
from gpudcis.slides.discovery import WHOLE_SLIDE_SOP_CLASS, list_slide_files
from gpudcis.slides.formats.dicom_instance import DicomInstance, get_first_item, get_pixel_size, is_volume, read_header
from gpudcis.slides.formats.dicom_level import DicomLevel, list_optical_path_ids
from gpudcis.slides.formats.level_scale import MIN_LEVEL_RATIO, infer_level_scale, is_downsampled_shape

_BRIGHTFIELD_CODE = "111744"


class DicomSource(TileSource):
    """The series that contains the file at `path`. Raises `SlideError` unless it is one complete colour scan."""

    format = "dicom"

    def __init__(self, path: Path) -> None:
        with ExitStack() as files, warnings.catch_warnings(action="ignore"):
            try:
                self._load_levels(path, _open_instances(path, files))
            except (*PARSING_ERRORS, BytesLengthException, InvalidDicomError) as error:
                raise make_truncation_error(path) from error
            self._files = files.pop_all()

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        tile = self._levels[level].read_tile(row, column, downsample, self._bits)
        # An empty frame breaks the rules of TILED_FULL. With a pyramid, a coarser level tells whether it held tissue.
        if tile is None and self._levels[level].is_tiled_full and len(self._levels) == 1:
            raise CorruptTileError("an empty frame")
        return tile

    def get_tile_sizes(self, level: int) -> np.ndarray:
        return self._levels[level].tile_sizes

    def close(self) -> None:
        self._files.close()

    def _load_levels(self, path: Path, instances: list[DicomInstance]) -> None:
        base_instances = _group_by_level(instances)[0]
        optical_paths = _list_optical_paths(base_instances)
        path_id, optical_path = next(iter(optical_paths.items()))
        if len(optical_paths) > 1:
            self.warnings = [f"The scan has {len(optical_paths)} optical paths; only {path_id!r} was analysed."]
        other_ids = optical_paths.keys() - {path_id}
        groups = _group_by_level([each for each in instances if set(list_optical_path_ids(each.header)) - other_ids])
        _check_single_scan(path, groups)
        base = groups[0][0]
        self.mpp = get_pixel_size(base.header)
        self.icc_profile = optical_path.get("ICCProfile") or base.header.get("ICCProfile")
        self._levels = [DicomLevel(path, groups[0], (1.0, 1.0), path_id)]
        for group in groups[1:]:
            scale = _infer_scale(path, base, group[0])
            if scale and scale[0] > self._levels[-1].level.scale[0]:
                self._levels.append(DicomLevel(path, group, scale, path_id))
        self.levels = [level.level for level in self._levels]
        self.focal_plane_count = self._levels[0].focal_plane_count
        self._bits = self._levels[0].estimate_bits()


def _open_instances(path: Path, files: ExitStack) -> list[DicomInstance]:
    """Open the colour instances of the series, without its label, overview and thumbnail, and without copies."""
    instances, has_volume = {}, False
    for file_path in sorted(list_slide_files(path)):
        file = files.enter_context(file_path.open("rb"))
        header = read_header(file)
        if header.SOPClassUID != WHOLE_SLIDE_SOP_CLASS:
            raise SlideError(f"{path}: is DICOM, but not a whole-slide image: it is {header.SOPClassUID.name}")
        has_volume |= is_volume(header)
        if is_volume(header) and header.get("SamplesPerPixel", 3) == 3:
            instance = DicomInstance(file_path, file, header)
            key = header.get("SOPInstanceUID") or file_path, instance.shape, get_pixel_size(header)
            instances[key] = instance
    if not has_volume:
        raise SlideError(f"{path}: its series has only a label or an overview: put all its files in one directory")
    if not instances:
        raise make_stain_error(path, "a greyscale image")
    return list(instances.values())


def _group_by_level(instances: list[DicomInstance]) -> list[list[DicomInstance]]:
    """Return the instances of each level, from the finest. Padded levels can share a shape, but not a pixel size."""
    groups = defaultdict(list)
    for instance in instances:
        (height, width), size = instance.shape, get_pixel_size(instance.header)
        groups[-height * width, float(f"{size[0]:.3g}") if size else 0, height].append(instance)
    return [groups[key] for key in sorted(groups)]


def _list_optical_paths(instances: list[DicomInstance]) -> dict[str, Dataset]:
    """Return the description of each optical path by its identifier, with the first brightfield path first."""
    paths: dict[str, Dataset] = {}
    for instance in sorted(instances, key=lambda instance: list_optical_path_ids(instance.header)):
        items = instance.header.get("OpticalPathSequence") or []
        descriptions = {str(item.get("OpticalPathIdentifier") or ""): item for item in items}
        paths |= {key: descriptions.get(key, Dataset()) for key in list_optical_path_ids(instance.header)}
    return dict(sorted(paths.items(), key=lambda entry: not _is_brightfield(entry[1])))


def _is_brightfield(optical_path: Dataset) -> bool:
    codes = optical_path.get("IlluminationTypeCodeSequence") or []
    return any(code.get("CodeValue") == _BRIGHTFIELD_CODE for code in codes)


def _check_single_scan(path: Path, groups: list[list[DicomInstance]]) -> None:
    pyramid_uids = {instance.header.get("PyramidUID") for group in groups for instance in group} - {None}
    origin_count = max(len({_get_slide_origin(instance.header) for instance in group}) for group in groups)
    if (scan_count := max(len(pyramid_uids), origin_count)) > 1:
        raise make_multiple_scans_error(path, scan_count)


def _get_slide_origin(header: Dataset) -> tuple[float, ...]:
    origin = get_first_item(header, "TotalPixelMatrixOriginSequence")
    return tuple(float(origin.get(f"{axis}OffsetInSlideCoordinateSystem") or 0) for axis in "XY")


def _infer_scale(path: Path, base: DicomInstance, instance: DicomInstance) -> tuple[float, float] | None:
    """Return the downsample of `instance`, or None if it is not usable as a level. Raises if it is another scan."""
    base_size, size = get_pixel_size(base.header), get_pixel_size(instance.header)
    ratio = size[0] / base_size[0] if size and base_size else None
    if instance.frame_count == 1 and not (ratio and ratio > MIN_LEVEL_RATIO) and not instance.header.get("ImageType"):
        return None  # It may be a label whose ImageType was removed.
    scale = infer_level_scale(base.shape, instance.shape, instance.frame_shape, ratio)
    may_be_level = (ratio or 1) > MIN_LEVEL_RATIO or is_downsampled_shape(base.shape, instance.shape)
    if scale is None and not may_be_level and instance.shape != instance.frame_shape:
        raise make_multiple_scans_error(path, 2)
    return scale
