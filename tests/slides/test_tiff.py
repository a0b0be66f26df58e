import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpudcis.errors import SlideError
from gpudcis.slides import base, open_slide, stored_tiles
from gpudcis.slides import slide as slide_module
from gpudcis.slides.formats import strips
from gpudcis.slides.formats.tiff import TiffSource
from tests.slides.writers import (
    RESOLUTION,
    compute_mean_difference,
    convert_to_ycbcr,
    corrupt_tile,
    downsample_image,
    make_image,
    read_whole_slide,
    write_svs,
)

RGB = make_image()
PLANES = np.moveaxis(RGB, -1, 0)
TILED = {"tile": (128, 128)}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
LAYOUTS = {
    "one-raw-strip": (RGB, {}),
    "raw-strips": (RGB, {"rowsperstrip": 7}),
    "lzw-strips": (RGB, {"rowsperstrip": 7, "compression": "lzw", "predictor": True}),
    "one-deflate-strip": (RGB, {"rowsperstrip": 10**6, "compression": "zlib"}),
    "jpeg-strips": (RGB, {"rowsperstrip": 16, "compression": "jpeg"}),
    "raw-tiles": (RGB, TILED),
    "bigtiff-zstd": (RGB, {**TILED, "bigtiff": True, "compression": "zstd"}),
    "oblong-tiles": (RGB, {"tile": (64, 256), "compression": "packbits"}),
    "webp": (RGB, {**TILED, "compression": "webp", "compressionargs": {"level": 95, "method": 0}}),
    "j2k": (RGB, {**TILED, "compression": "jpeg2000"}),
    "planar-raw": (PLANES, {"planarconfig": "separate"}),
    "planar-tiles": (PLANES, {**TILED, "planarconfig": "separate", "compression": "zlib"}),
    "planar-jpeg": (PLANES, {**TILED, "planarconfig": "separate", "compression": "jpeg"}),
    "16-bit-big-endian": (RGB.astype(">u2") << 8, {"byteorder": ">"}),
    "ycbcr": (convert_to_ycbcr(RGB), {"photometric": "ycbcr", "subsampling": (1, 1), **TILED}),
    "spare-channel": (np.dstack([RGB, 0 * RGB[..., 0]]), {"extrasamples": ["unspecified"]}),
}


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **{"photometric": "rgb", **RESOLUTION, **options})
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_decodes_to_source_image(tmp_path, layout):
    pixels, options = LAYOUTS[layout]
    path = write_tiff(tmp_path / "a.tif", pixels, **options)
    lossy = any(word in layout for word in ("jpeg", "webp", "ycbcr"))
    assert compute_mean_difference(read_whole_slide(path), RGB) <= (2.5 if lossy else 0)
    halved = read_whole_slide(path, 1.0)[:193, :257]
    assert compute_mean_difference(halved, downsample_image(RGB, 2)) <= (2.5 if lossy or layout == "j2k" else 0.1)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_palette_and_alpha_match_pillow(tmp_path, name):
    paletted = Image.fromarray(RGB).quantize(64)
    paletted.save(tmp_path / name)
    assert np.array_equal(read_whole_slide(tmp_path / name, mpp=0.5), paletted.convert("RGB"))
    rgba = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    rgba[:100], rgba[100:110, :, 3] = 0, 128
    Image.fromarray(rgba).save(tmp_path / name)
    expected = Image.alpha_composite(Image.new("RGBA", RGB.shape[1::-1], "white"), Image.fromarray(rgba))
    assert compute_mean_difference(read_whole_slide(tmp_path / name, mpp=0.5), np.asarray(expected)[..., :3]) < 0.02


@pytest.mark.parametrize("channels_as_pages", [False, True])
def test_ome_pyramid_is_found_after_label(tmp_path, channels_as_pages):
    arrange = (lambda rgb: np.moveaxis(rgb, -1, 0)) if channels_as_pages else np.asarray
    options = {"photometric": "minisblack" if channels_as_pages else "rgb", **TILED}
    size = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(np.zeros((600, 600, 3), np.uint8), metadata={"Name": "label image"})
        writer.write(
            arrange(RGB), subifds=1, metadata={"axes": "CYX" if channels_as_pages else "YXS", **size}, **options
        )
        writer.write(arrange(downsample_image(RGB, 4) - 1), subfiletype=1, **options)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        assert (slide.info.format, slide.info.mpp, slide.info.mpp_source) == ("ome-tiff", (0.5, 0.5), "vendor")
        assert np.array_equal(slide.read_region(0.5, 0, 0, 387, 515), RGB)
        assert np.array_equal(slide.read_region(2, 0, 0, 96, 128), downsample_image(RGB, 4) - 1)


def test_middle_focal_plane_is_read(tmp_path):
    path = write_tiff(tmp_path / "a.ome.tif", np.stack([RGB // 2, RGB, RGB // 3]), metadata={"axes": "ZYXS", **OME})
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 387, 515), RGB)
        assert "3 focal planes" in slide.warnings[0]


def test_label_with_level_shape_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB, metadata=None, **TILED, **RESOLUTION)
        writer.write(0 * downsample_image(RGB, 2), subfiletype=1, description="Label", metadata=None, **TILED)
        writer.write(0 * downsample_image(RGB, 4), metadata=None)
    for factor in (2, 4):
        expected = downsample_image(RGB, factor)
        assert (
            compute_mean_difference(
                read_whole_slide(tmp_path / "a.tif", factor / 2)[: len(expected), : expected.shape[1]], expected
            )
            < 1
        )


@pytest.mark.parametrize(
    ("name", "second", "metadata"),
    [
        ("a.tif", RGB, None),
        ("a.tif", RGB, {}),
        ("a.tif", RGB[:300], None),
        ("a.ome.tif", downsample_image(RGB, 4), OME),
    ],
)
def test_file_with_two_scans_is_rejected(tmp_path, name, second, metadata):
    with tifffile.TiffWriter(tmp_path / name) as writer:
        for pixels in (RGB, second):
            writer.write(pixels, metadata=metadata, **TILED, **RESOLUTION)
    with pytest.raises(SlideError, match="2 separate images"):
        open_slide(tmp_path / name)


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (RGB[..., 0], {"photometric": "minisblack"}, "not H&E"),
        (np.stack([RGB[..., 0]] * 5), {"photometric": "minisblack", "ome": True}, "not H&E"),
        (RGB.astype(np.float32), {}, "export it as RGB"),
        (np.dstack([RGB, RGB[..., 0]]), {"photometric": "separated"}, "export it as RGB"),
    ],
)
def test_non_rgb_samples_are_rejected(tmp_path, pixels, options, message):
    with pytest.raises(SlideError, match=message):
        open_slide(write_tiff(tmp_path / "a.tif", pixels, **options))


@pytest.mark.parametrize("name", ["a.png", "a.JPG"])
def test_plain_image_requires_mpp_and_complete_color_data(tmp_path, monkeypatch, name):
    path = tmp_path / name
    Image.fromarray(RGB).save(path, dpi=(50800, 50800))
    assert np.array_equal(read_whole_slide(path, mpp=0.5), Image.open(path))
    with pytest.raises(SlideError, match="--mpp"):
        open_slide(path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path, mpp=0.5)
    Image.fromarray(RGB[..., 0]).save(path)
    with pytest.raises(SlideError, match="not H&E"):
        open_slide(path, mpp=0.5)
    monkeypatch.setattr(base, "MAX_SEGMENT_PIXELS", 1000)
    with pytest.raises(SlideError, match="save the image as a tiled TIFF"):
        open_slide(path, mpp=0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (50800, 101600), "resolutionunit": "inch"}, (0.5, 0.25)),
        ({"resolution": (4, 4), "resolutionunit": None, "imagej": True, "metadata": {"unit": "um"}}, (0.25, 0.25)),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, "cannot be right.*--mpp"),
        ({"resolution": (2e6, 2e6)}, "cannot be right.*--mpp"),
        ({"resolution": (10, 10)}, "cannot be right.*--mpp"),
        ({"resolution": None, "resolutionunit": None}, "no pixel size.*--mpp"),
        ({"resolution": (5000, 5000)}, "too coarse.*1.1 µm/px or finer"),
    ],
)
def test_pixel_size_is_read_from_tags(tmp_path, options, expected):
    path = write_tiff(tmp_path / "a.tif", RGB, **options)
    if isinstance(expected, str):
        with pytest.raises(SlideError, match=expected):
            open_slide(path)
    else:
        with open_slide(path) as slide:
            assert (slide.info.mpp, slide.info.mpp_source, slide.warnings) == (expected, "tiff-tags", [])
    with open_slide(path, mpp=0.9) as slide:
        assert (slide.info.mpp, slide.info.mpp_source) == ((0.9, 0.9), "override")
        assert "coarse" in slide.warnings[0]


def test_vendor_pixel_size_precedes_tags(tmp_path):
    path = write_tiff(tmp_path / "a.svs", RGB, description="Aperio Image Library\r\n|MPP = 0,2520|A = 1", metadata=None)
    with open_slide(path) as slide:
        assert (slide.info.mpp, slide.info.mpp_source) == ((0.252, 0.252), "vendor")
    with pytest.raises(SlideError, match="--mpp"):
        open_slide(write_svs(tmp_path / "b.svs", RGB, mpp=None))


def test_oversized_slide_is_rejected(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.zeros((1, 170_000, 3), np.uint8))
    with pytest.raises(SlideError, match="past the limit of 160 mm"):
        open_slide(path, mpp=1)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "rowsperstrip": 4}, {"compression": "zstd", **TILED}])
def test_single_level_is_read_in_bounded_memory(tmp_path, monkeypatch, options):
    rgb = np.tile(make_image(256, 256), (12, 6, 1))
    path = write_tiff(tmp_path / "a.tif", rgb, **options)
    read_whole_slide(write_tiff(tmp_path / "warm.tif", RGB), 4)
    monkeypatch.setattr(stored_tiles, "CACHE_BYTES", 1 << 19)
    monkeypatch.setattr(strips, "MAX_CACHED_PIXELS", 1 << 17)
    monkeypatch.setattr(slide_module, "MAX_CHUNK_SIDE", 512)
    tracemalloc.start()
    actual = read_whole_slide(path, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compute_mean_difference(actual, downsample_image(rgb, 8)) < 0.1
    assert peak < rgb.nbytes / 2


def test_strips_are_decoded_once_and_corrupt_strip_is_reported(tmp_path, monkeypatch):
    path = write_tiff(tmp_path / "a.tif", RGB, compression="zlib", rowsperstrip=32)
    corrupt_tile(path, 0, 9)
    monkeypatch.setattr(stored_tiles, "CACHE_BYTES", 0)
    monkeypatch.setattr(strips, "MAX_CACHED_PIXELS", 0)
    decoded, tile = [], TiffSource.read_tile
    monkeypatch.setattr(TiffSource, "read_tile", lambda self, *key: decoded.append(key) or tile(self, *key))
    with open_slide(path) as slide:
        actual = np.hstack([slide.read_region(0.5, 0, x, 387, 103) for x in range(0, 515, 103)])
        assert slide.unread_boxes == [(0, 256, 256, 387), (256, 256, 512, 387), (512, 256, 515, 387)]
    assert np.array_equal(actual[:256], RGB[:256])
    assert len(decoded) == len(set(decoded))
