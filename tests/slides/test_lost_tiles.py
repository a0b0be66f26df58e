"""Absent and blank tiles: lost tissue is unread, unscanned glass is not, and blank levels are not used."""

import numpy as np
import openslide
import pytest
import tifffile

from gpudcis.config.reading import ReadingSettings
from gpudcis.slides import open_slide
from tests.slides.dicom_writer import write_instance, write_sparse_instance
from tests.slides.writers import (
    RESOLUTION,
    compute_mean_difference,
    downsample_image,
    encode_jpeg,
    make_image,
    read_whole_slide,
    split_into_tiles,
    write_ome_zarr,
    write_svs,
)

RGB = make_image(512, 640)
LOST_INDEX, LOST_BOX = 1, (128, 0, 256, 128)
OPENSLIDE = ReadingSettings(decoder="openslide")


def write_pyramid(path, levels, absent=(), **options):
    """`absent` has the (level, index) of the zero-length tiles."""
    with tifffile.TiffWriter(path) as writer:
        for level, rgb in enumerate(levels):
            encode = encode_jpeg if (level, 0) in absent else np.asarray  # The first tile cannot be None.
            empty = b"" if (level, 0) in absent else None
            tiles = (
                empty if (level, index) in absent else encode(tile) for index, tile in enumerate(split_into_tiles(rgb))
            )
            layout = {"shape": rgb.shape, "dtype": "u1", "tile": (128, 128), "compression": "jpeg", "metadata": None}
            writer.write(tiles, subfiletype=int(level > 0), **(layout | RESOLUTION | options))
    return path


def fill_lost_tile(value):
    rgb = RGB.copy()
    rgb[:128, 128:256] = value
    return rgb


def write_with_lost_tile(directory, layout):
    quarter = downsample_image(RGB, 4)
    match layout:
        case "svs":
            return write_svs(directory / "a.svs", RGB, omit={(0, LOST_INDEX)})
        case "svs-thumbnail-only":
            return write_svs(directory / "a.svs", RGB, factors=(1,), omit={(0, LOST_INDEX)})
        case "jpeg" | "zlib":
            return write_pyramid(directory / "a.tif", [RGB, quarter], {(0, LOST_INDEX)}, compression=layout)
        case "white" | "black":
            return write_pyramid(directory / "a.tif", [fill_lost_tile(255 * (layout == "white")), quarter])
        case "zarr":
            return write_ome_zarr(directory / "a.zarr", [fill_lost_tile(0), quarter])
    write_instance(directory / "b.dcm", quarter, mpp=(2, 2))
    if layout == "dicom-sparse":
        positions = [(y, x) for y in range(0, 512, 128) for x in range(0, 640, 128) if (y, x) != (0, 128)]
        return write_sparse_instance(directory / "a.dcm", RGB, positions)
    tiles = [b"" if index == LOST_INDEX else tile for index, tile in enumerate(split_into_tiles(RGB))]
    return write_instance(directory / "a.dcm", RGB, tiles=tiles)


@pytest.mark.parametrize("mpp", [0.5, 1])
@pytest.mark.parametrize(
    ("layout", "decoder"),
    [
        *((layout, "auto") for layout in ("svs", "svs-thumbnail-only", "jpeg", "zlib", "white", "black", "zarr")),
        *(("dicom-sparse", "auto"), ("dicom-empty-frame", "auto")),
        *((layout, "openslide") for layout in ("svs", "svs-thumbnail-only", "jpeg", "dicom-sparse")),
    ],
)
def test_tile_missing_under_tissue_is_unread(tmp_path, layout, decoder, mpp):
    with open_slide(write_with_lost_tile(tmp_path, layout), settings=ReadingSettings(decoder=decoder)) as slide:
        slide.read_region(mpp, 0, 0, *slide.get_shape(mpp))
        assert slide.unread_boxes == [LOST_BOX]


@pytest.mark.parametrize("settings", [ReadingSettings(), OPENSLIDE])
@pytest.mark.parametrize("fill", [0, 225, 255])
@pytest.mark.parametrize("factor", [2, 4, 16])
def test_unscanned_tile_beside_tissue_is_white_and_not_unread(tmp_path, settings, fill, factor):
    rgb = fill_lost_tile(fill)
    levels = [rgb, downsample_image(rgb, factor)]
    path = write_pyramid(tmp_path / "a.tif", levels, {(0, LOST_INDEX)}, compressionargs={"level": 50})
    with open_slide(path, settings=settings) as slide:
        assert slide.read_region(0.5, 0, 0, 512, 640)[:128, 128:256].min() == 255
        assert slide.unread_boxes == []


def test_tissue_that_only_the_coarsest_level_shows_is_unread(tmp_path):
    levels = [downsample_image(RGB, factor) for factor in (1, 2, 4)]
    absent = {(0, 0), (0, 1), (0, 5), (0, 6), (1, 0)}
    with open_slide(write_pyramid(tmp_path / "a.tif", levels, absent)) as slide:
        slide.read_region(1, 0, 0, 256, 320)
        assert slide.unread_boxes == [(0, 0, 256, 256)]


@pytest.mark.parametrize(("glass_margin", "expected"), [(0, [(256, 128, 384, 256)]), (24, [])])
def test_hole_without_pyramid_is_unread_only_if_tissue_reaches_its_edges(tmp_path, glass_margin, expected):
    rgb = RGB.copy()
    rgb[128 - glass_margin : 256 + glass_margin, 256 - glass_margin : 384 + glass_margin] = 235
    with open_slide(write_pyramid(tmp_path / "a.tif", [rgb], {(0, 7)})) as slide:
        slide.read_region(0.5, 0, 0, 512, 640)
        assert slide.unread_boxes == expected


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"tile": (128, 128), "planarconfig": "separate", "compression": "zlib"}]
)
def test_empty_strip_or_color_plane_is_unread(tmp_path, options):
    pixels = np.moveaxis(RGB, -1, 0) if "tile" in options else RGB
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", rowsperstrip=128, **RESOLUTION, **options)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tag = tiff.pages[0].tags["TileByteCounts" if "tile" in options else "StripByteCounts"]
        tag.overwrite([0, *tag.value[1:]])
    with open_slide(tmp_path / "a.tif") as slide:
        slide.read_region(0.5, 0, 0, 512, 640)
        assert slide.unread_boxes == [(0, 0, 128 if "tile" in options else 640, 128)]


@pytest.mark.parametrize(
    ("compression", "settings"), [("jpeg", ReadingSettings()), (None, ReadingSettings()), ("jpeg", OPENSLIDE)]
)
@pytest.mark.parametrize(("blank_factors", "value"), [((2, 4), 255), ((2, 4), 0), ((2,), 230), ((4,), 255)])
def test_blank_reduced_levels_are_not_used(tmp_path, compression, settings, blank_factors, value):
    levels = {factor: downsample_image(RGB, factor) for factor in (1, 2, 4)}
    stored = [np.full_like(rgb, value) if factor in blank_factors else rgb for factor, rgb in levels.items()]
    with open_slide(write_pyramid(tmp_path / "a.tif", stored, compression=compression), settings=settings) as slide:
        for factor, expected in levels.items():
            assert compute_mean_difference(slide.read_region(factor / 2, 0, 0, *expected.shape[:2]), expected) < 5
        assert slide.unread_boxes == slide.warnings == []


def test_partly_blank_reduced_level_is_not_used(tmp_path):
    half = downsample_image(RGB, 2)
    damaged = half.copy()
    damaged[128:, 128:256] = 255
    assert compute_mean_difference(read_whole_slide(write_pyramid(tmp_path / "a.tif", [RGB, damaged]), 1), half) < 4


def test_blank_dicom_level_is_not_used(tmp_path):
    write_instance(tmp_path / "a.dcm", RGB)
    quarter = downsample_image(RGB, 4)
    write_instance(tmp_path / "b.dcm", quarter, mpp=(2, 2), tiles=[encode_jpeg(np.full((128, 128, 3), 255, "u1"))] * 2)
    assert compute_mean_difference(read_whole_slide(tmp_path, 2), quarter) < 4


def test_bounds_origin_of_sparse_tiff_matches_openslide(tmp_path):
    absent = {(0, index) for index in range(20) if index < 5 or index % 5 < 2}
    path = write_pyramid(tmp_path / "a.tif", [RGB], absent)
    properties = openslide.OpenSlide(path).properties
    with open_slide(path) as slide:
        assert slide.info.bounds_origin == (256, 128) == tuple(int(properties[f"openslide.bounds-{a}"]) for a in "xy")
