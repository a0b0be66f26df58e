"""DICOM as scanners, converters and anonymisers write it."""

import numpy as np
import pydicom
import pytest

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides.dicom_writer import make_dataset, write_instance, write_sparse_instance
from tests.slides.writers import (
    compute_mean_difference,
    downsample_image,
    make_image,
    pad_to_tiles,
    read_whole_slide,
    split_into_tiles,
)

RGB = make_image(200, 300)
GRID = [(y, x) for y in (0, 128) for x in (0, 128, 256)]


def make_optical_path(identifier, is_brightfield=True):
    code = make_dataset(CodeValue="111744" if is_brightfield else "111743", CodingSchemeDesignator="DCM")
    return make_dataset(OpticalPathIdentifier=identifier, IlluminationTypeCodeSequence=[code])


@pytest.mark.parametrize("shape", [(600, 600), (528, 792)])
@pytest.mark.parametrize("variant", ["spacing", "padded-base", "same-spacing", "no-spacing", "openslide"])
def test_levels_padded_to_whole_frames_keep_their_scale(tmp_path, shape, variant):
    rgb, factors = make_image(*shape), (1, 2, 4, 8, 12)
    for factor in factors[: 3 if variant == "openslide" else None]:
        level = downsample_image(rgb, factor)
        attributes = {"mpp": (0.5 if variant == "same-spacing" else factor / 2,) * 2}
        if variant == "no-spacing":
            attributes["SharedFunctionalGroupsSequence"] = []
        padded = pad_to_tiles(level) if factor > 1 or variant == "padded-base" else level
        write_instance(tmp_path / f"{factor}.dcm", padded, encoding="plain", **attributes)
    with open_slide(
        tmp_path, mpp=0.5, settings=ReadingSettings(decoder="openslide" if variant == "openslide" else "auto")
    ) as slide:
        for factor in factors:
            expected = downsample_image(rgb, factor)
            assert compute_mean_difference(slide.read_region(factor / 2, 0, 0, *expected.shape[:2]), expected) < 1.5
        assert slide.warnings == slide.unread_boxes == []


@pytest.mark.parametrize("plane_count", [1, 3])
@pytest.mark.parametrize("layout", ["full", "sparse", "files", "concatenation"])
@pytest.mark.parametrize("brightfield_index", [0, 1])
def test_brightfield_optical_path_is_read_at_its_middle_plane(tmp_path, plane_count, layout, brightfield_index):
    paths = [make_optical_path(f"P{index}", index == brightfield_index) for index in (0, 1)]
    layers = [(index, plane) for index in (0, 1) for plane in range(plane_count)]
    images = [RGB if layer == (brightfield_index, plane_count // 2) else RGB // 2 for layer in layers]
    tiles = [tile for image in images for tile in split_into_tiles(image)]
    common = {"encoding": "plain", "OpticalPathSequence": paths}
    if layout == "full":
        write_instance(tmp_path / "a.dcm", RGB, tiles=tiles, NumberOfOpticalPaths=2, **common)
    elif layout == "sparse":
        path_ids, z_offsets = zip(*((f"P{index}", plane) for index, plane in layers for _ in GRID), strict=True)
        positions = GRID * len(layers)
        write_sparse_instance(
            tmp_path / "a.dcm", RGB, positions, tiles=tiles, path_ids=path_ids, z_offsets=z_offsets, **common
        )
    elif layout == "files":
        for index, path in enumerate(paths):
            part = tiles[index * len(tiles) // 2 :][: len(tiles) // 2]
            write_instance(tmp_path / f"{index}.dcm", RGB, encoding="plain", tiles=part, OpticalPathSequence=[path])
    else:
        for first, part in ((0, tiles[:4]), (4, tiles[4:])):
            write_instance(tmp_path / f"{first}.dcm", RGB, tiles=part, ConcatenationFrameOffsetNumber=first, **common)
    with open_slide(tmp_path) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 200, 300), RGB)
        assert any("2 optical paths" in warning for warning in slide.warnings)
        assert sum("focal planes" in warning for warning in slide.warnings) == (plane_count > 1)


@pytest.mark.parametrize("image_type", [None, "", ["ORIGINAL", "PRIMARY"], "DERIVED"])
def test_series_without_image_flavor_is_read_without_its_label(tmp_path, image_type):
    write_instance(tmp_path / "a.dcm", RGB, encoding="plain", ImageType=image_type)
    label = np.zeros((100, 150, 3), np.uint8)
    attributes = {"Rows": 100, "Columns": 150, "SharedFunctionalGroupsSequence": None, "ImageType": image_type}
    write_instance(tmp_path / "b.dcm", label, encoding="plain", tiles=[label], **attributes)
    assert compute_mean_difference(read_whole_slide(tmp_path, 1), downsample_image(RGB, 2)) < 0.1


@pytest.mark.parametrize("frame_count", [1, 6])
def test_plane_position_in_shared_group_is_accepted(tmp_path, frame_count):
    rgb = RGB if frame_count > 1 else RGB[:128, :128]
    position = make_dataset(RowPositionInTotalImagePixelMatrix=1, ColumnPositionInTotalImagePixelMatrix=1)
    write_instance(
        tmp_path / "a.dcm",
        rgb,
        encoding="plain",
        DimensionOrganizationType="TILED_SPARSE",
        SharedFunctionalGroupsSequence=[make_dataset(PlanePositionSlideSequence=[position])],
        PerFrameFunctionalGroupsSequence=[make_dataset() for _ in range(frame_count)],
    )
    assert np.array_equal(read_whole_slide(tmp_path, mpp=0.5), rgb)


@pytest.mark.parametrize(("encoding", "tolerance"), [("plain", 0), ("plain-implicit-ybr", 1), ("jpeg", 2.5)])
@pytest.mark.parametrize("has_undefined_lengths", [False, True])
def test_overlapping_frames_are_composited(tmp_path, encoding, tolerance, has_undefined_lengths):
    positions = [(y, x) for x in (-20, 90, 201) for y in (-7, 100)][:-1]
    path = write_sparse_instance(tmp_path / "a.dcm", RGB, positions, encoding=encoding)
    dataset = pydicom.dcmread(path)
    for element in dataset.iterall():
        element.is_undefined_length |= has_undefined_lengths and element.VR == "SQ"
    dataset.save_as(path)
    expected = RGB.copy()
    expected[121:, 218:] = 255
    assert compute_mean_difference(read_whole_slide(path), expected) <= tolerance


@pytest.mark.parametrize(("offset_table", "fragments"), [("basic", 1), ("basic", 3), ("extended", 1)])
def test_offset_table_locates_frames_and_truncation_is_detected(tmp_path, offset_table, fragments):
    path = write_instance(tmp_path / "a.dcm", RGB, offset_table=offset_table, fragments=fragments)
    assert compute_mean_difference(read_whole_slide(path), RGB) < 2.5
    content = path.read_bytes()
    for byte_count in (len(content) - 100, len(content) // 2):
        path.write_bytes(content[:byte_count])
        with pytest.raises(SlideError, match="truncated"):
            open_slide(path)


def test_missing_attribute_is_named(tmp_path):
    with pytest.raises(SlideError, match="lacks TotalPixelMatrixRows"):
        open_slide(write_instance(tmp_path / "a.dcm", RGB, TotalPixelMatrixRows=None))
