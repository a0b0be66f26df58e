"""OME-Zarr, JPEG 2000 files, and the TIFF variants of converters."""

import shutil
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from gpudcis.slides.discovery import find_slides, list_slide_files
from tests.slides.writers import (
    RESOLUTION,
    compute_mean_difference,
    downsample_image,
    make_image,
    pad_to_tiles,
    read_whole_slide,
    write_ome_zarr,
)

RGB = make_image(200, 300)
QUARTER = downsample_image(RGB, 4) - 1
"""Darker by one, which shows that this level was read."""


@pytest.mark.parametrize(("zarr_format", "axes", "chunk_channels"), [(2, "cyx", 1), (3, "cyx", 3), (3, "yxc", 3)])
def test_ome_zarr_levels_and_pixel_size_are_read(tmp_path, zarr_format, axes, chunk_channels):
    options = {"zarr_format": zarr_format, "axes": axes, "chunk_channels": chunk_channels}
    with open_slide(write_ome_zarr(tmp_path / "a.ome.zarr", [RGB, QUARTER], **options)) as slide:
        assert (slide.info.format, slide.info.mpp, slide.decoder) == ("ome-zarr", (0.5, 0.5), "zarr")
        assert np.array_equal(slide.read_region(0.5, 0, 0, 200, 300), RGB)
        assert np.array_equal(slide.read_region(2, 0, 0, 50, 75), QUARTER)


def test_bioformats2raw_layout_is_one_slide_without_its_label(tmp_path):
    root = tmp_path / "scan"
    zarr.open_group(root, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    stack = np.stack([RGB // 2, RGB, RGB // 3])[None, ..., ::-1].astype(np.uint16) << 4
    channels = {"channels": [{"color": color} for color in ("0000FF", "00FF00", "FF0000")]}
    write_ome_zarr(root / "0", [stack], zarr_format=2, axes="tczyx", omero=channels)
    write_ome_zarr(root / "1", [0 * RGB], zarr_format=2, name="label image")
    assert find_slides(tmp_path) == [root]
    assert list_slide_files(root) == [root, *sorted(path for path in root.rglob("*") if path.is_file())]
    assert np.array_equal(read_whole_slide(root), RGB)
    write_ome_zarr(root / "2", [RGB], zarr_format=2)
    with pytest.raises(SlideError, match="2 separate images"):
        open_slide(root)


@pytest.mark.parametrize("fault", ["corrupt", "absent"])
def test_damaged_zarr_chunk_is_unread(tmp_path, fault):
    path = write_ome_zarr(tmp_path / "a.zarr", [RGB])
    chunk = path / "0/c/1/0/1"
    chunk.write_bytes(b"junk") if fault == "corrupt" else chunk.unlink()
    with open_slide(path) as slide:
        slide.read_region(0.5, 0, 0, 200, 300)
        [(left, top, right, bottom)] = slide.unread_boxes
    assert left <= 128 and top == 0 and right >= 256 and bottom >= 128


def test_invalid_zarr_fails_with_cause(tmp_path):
    with pytest.raises(SlideError, match="not H&E"):
        open_slide(write_ome_zarr(tmp_path / "grey.zarr", [RGB[..., :1]]))
    zarr.open_group(tmp_path / "plain.zarr", mode="w")
    with pytest.raises(SlideError, match="without an OME multiscale image"):
        open_slide(tmp_path / "plain.zarr")
    shutil.rmtree(write_ome_zarr(tmp_path / "cut.zarr", [RGB]) / "0")
    (tmp_path / "empty.zarr").mkdir()
    for name in ("cut.zarr", "empty.zarr"):
        with pytest.raises(SlideError, match="truncated"):
            open_slide(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jp2", {}),
        ("a.j2k", {"tile_size": (128, 64)}),
        ("a.jp2", {"tile_size": (100, 75), "num_resolutions": 3, "plt": True}),
        ("a.jp2", {"tile_size": (128, 128), "mct": 1, "progression": "RPCL"}),
    ],
)
def test_jpeg2000_file_is_read_tile_by_tile(tmp_path, name, options):
    Image.fromarray(RGB).save(path := tmp_path / name, **options)
    assert np.array_equal(read_whole_slide(path, mpp=0.5), RGB)
    for factor in (2, 4):
        assert compute_mean_difference(read_whole_slide(path, factor / 2, mpp=0.5), downsample_image(RGB, factor)) < 3
    with pytest.raises(SlideError, match="no pixel size"):
        open_slide(path)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path, mpp=0.5)


def test_jp2_capture_resolution_gives_pixel_size(tmp_path):
    content = bytearray(imagecodecs.jpeg2k_encode(RGB, codecformat="jp2"))
    start = content.index(b"jp2h") - 4
    size = int.from_bytes(content[start : start + 4])
    content[start + size : start + size] = struct.pack(">I4sI4s4H2b", 26, b"res ", 18, b"resc", 4, 1, 2, 1, 6, 6)
    content[start : start + 4] = (size + 26).to_bytes(4)
    (tmp_path / "a.jp2").write_bytes(content)
    with open_slide(tmp_path / "a.jp2") as slide:
        assert slide.info.mpp == (0.5, 0.25)


@pytest.mark.parametrize("name", ["a.bmp", "a.webp", "a.png"])
def test_plain_image_with_alpha_is_read(tmp_path, name):
    Image.fromarray(RGB).convert("RGBA").save(tmp_path / name, lossless=True)
    assert np.array_equal(read_whole_slide(tmp_path / name, mpp=0.5), RGB)


def test_libvips_ome_tiff_with_page_per_channel_is_read(tmp_path):
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        '<Pixels ID="Pixels:0" Type="uint8" DimensionOrder="XYCZT" SizeX="300" SizeY="200" SizeC="3" SizeZ="1" '
        'SizeT="1" PhysicalSizeX="0.5" PhysicalSizeY="0.5"/></Image></OME>'
    )
    options = {"tile": (128, 128), "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=False) as writer:
        for channel in range(3):
            writer.write(RGB[..., channel], description=description, subifds=1, subfiletype=2, **options)
            writer.write(QUARTER[..., channel], subfiletype=1, **options)
    assert np.array_equal(read_whole_slide(tmp_path / "a.ome.tif"), RGB)
    assert np.array_equal(read_whole_slide(tmp_path / "a.ome.tif", 2), QUARTER)


@pytest.mark.parametrize("shape", [(600, 600), (528, 792)])
@pytest.mark.parametrize("has_level_resolution", [True, False])
def test_tiff_levels_padded_to_whole_tiles_keep_their_scale(tmp_path, shape, has_level_resolution):
    rgb = make_image(*shape)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(rgb, tile=(128, 128), metadata=None, **RESOLUTION)
        for factor in (2, 4, 8):
            tags = RESOLUTION | {"resolution": (2e4 / factor,) * 2} if has_level_resolution else {}
            writer.write(
                pad_to_tiles(downsample_image(rgb, factor)), tile=(128, 128), subfiletype=1, metadata=None, **tags
            )
    for factor in (2, 4, 8):
        assert (
            compute_mean_difference(read_whole_slide(tmp_path / "a.tif", factor / 2), downsample_image(rgb, factor))
            < 0.5
        )
