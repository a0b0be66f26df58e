"""Colour spaces with wrong tags, bit depths, JPEG padding and ICC profiles: each gives the clean file's pixels."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides.dicom_writer import make_dataset, write_instance
from tests.slides.writers import (
    RESOLUTION,
    compute_mean_difference,
    convert_to_ycbcr,
    downsample_image,
    encode_j2k,
    encode_jpeg,
    encode_subsampled_j2k,
    encode_unmarked_rgb_jpeg,
    make_image,
    read_whole_slide,
    split_into_tiles,
    write_svs,
)

RGB = make_image(200, 300)
ADOBE_RGB = bytes(imagecodecs.cms_profile("adobergb"))


def remove_jfif(stream):
    return stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]


JPEG_ENCODERS = {
    "ycbcr-420": encode_jpeg,
    "ycbcr-420-unmarked": lambda tile: remove_jfif(encode_jpeg(tile)),
    "ycbcr-444": lambda tile: imagecodecs.jpeg8_encode(tile, level=95, subsampling="444"),
    "ycbcr-444-unmarked": lambda tile: encode_unmarked_rgb_jpeg(convert_to_ycbcr(tile)),
    "rgb": lambda tile: imagecodecs.jpeg8_encode(tile, level=95, colorspace="RGB", outcolorspace="RGB"),
    "rgb-unmarked": encode_unmarked_rgb_jpeg,
}
JPEG2000_ENCODERS = {
    "rgb": encode_j2k,
    "rgb-transformed": lambda tile: encode_j2k(tile, mct=True),
    "rgb-jp2": lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="jp2"),
    "ycbcr": lambda tile: encode_j2k(convert_to_ycbcr(tile)),
    "ycbcr-transformed": lambda tile: encode_j2k(convert_to_ycbcr(tile), mct=True),
    "ycbcr-422": encode_subsampled_j2k,
}


def write_tiles(path, encode, rgb=RGB, compression=7, photometric=None):
    layout = {"shape": rgb.shape, "dtype": "u1", "tile": (128, 128), "photometric": "rgb"}
    tifffile.imwrite(path, map(encode, split_into_tiles(rgb)), compression=compression, **layout, **RESOLUTION)
    if photometric:
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags["PhotometricInterpretation"].overwrite(int(tifffile.PHOTOMETRIC[photometric]))
    return path


def assert_matches_source(path, rgb=RGB):
    for factor in (1, 2, 4):
        assert compute_mean_difference(read_whole_slide(path, factor / 2), downsample_image(rgb, factor)) < 4


@pytest.mark.parametrize("is_tagged_rgb", [True, False])
@pytest.mark.parametrize("encoding", JPEG_ENCODERS)
def test_jpeg_colors_do_not_depend_on_tag(tmp_path, encoding, is_tagged_rgb):
    encode = JPEG_ENCODERS[encoding]
    assert_matches_source(write_tiles(tmp_path / "a.tif", encode, photometric="RGB" if is_tagged_rgb else "YCBCR"))
    frames, photometric = list(map(encode, split_into_tiles(RGB))), "RGB" if is_tagged_rgb else "YBR_FULL_422"
    assert_matches_source(write_instance(tmp_path / "a.dcm", RGB, tiles=frames, PhotometricInterpretation=photometric))


def test_rgb_jpeg_with_wrong_jfif_segment_follows_tag(tmp_path):
    jfif_header = encode_jpeg(RGB)[:20]
    path = write_tiles(
        tmp_path / "a.tif", lambda tile: jfif_header + encode_unmarked_rgb_jpeg(tile)[2:], photometric="RGB"
    )
    assert_matches_source(path)


@pytest.mark.parametrize("compression", [33003, 33005])
@pytest.mark.parametrize("encoding", JPEG2000_ENCODERS)
def test_jpeg2000_colors_do_not_depend_on_tag(tmp_path, encoding, compression):
    encode = {tile.tobytes(): JPEG2000_ENCODERS[encoding](tile) for tile in split_into_tiles(RGB)}
    frames, photometric = list(encode.values()), "RGB" if compression == 33005 else "YBR_FULL"
    assert_matches_source(write_tiles(tmp_path / "a.tif", lambda tile: encode[tile.tobytes()], RGB, compression))
    options = {"encode": lambda tile: encode[tile.tobytes()], "compression": compression, "factors": (1,)}
    assert_matches_source(write_svs(tmp_path / "a.svs", RGB, **options))
    attributes = {"encoding": "j2k-rgb", "tiles": frames, "PhotometricInterpretation": photometric}
    assert_matches_source(write_instance(tmp_path / "a.dcm", RGB, **attributes))


@pytest.mark.parametrize("color", [(235, 235, 235), (150, 100, 170), (30, 30, 30)])
def test_flat_color_keeps_correct_tag(tmp_path, color):
    rgb = np.full_like(RGB, color)
    assert_matches_source(write_tiles(tmp_path / "a.tif", encode_unmarked_rgb_jpeg, rgb, photometric="RGB"), rgb)
    encode = JPEG_ENCODERS["ycbcr-444-unmarked"]
    assert_matches_source(write_tiles(tmp_path / "b.tif", encode, rgb, photometric="YCBCR"), rgb)


def test_openslide_is_rejected_where_it_follows_wrong_tag(tmp_path):
    path = write_svs(tmp_path / "a.svs", RGB, encode=encode_j2k, compression=33003)
    with pytest.raises(SlideError, match=r"openslide.*wrong colours"):
        open_slide(path, settings=ReadingSettings(decoder="openslide"))


@pytest.mark.parametrize("padding", [bytes(1), bytes(16), bytes(999), b"\xff" * 9, b"U" * 40, b"arbitrary bytes" * 4])
def test_padding_before_jpeg_end_marker_changes_no_pixel(tmp_path, padding):
    path = write_tiles(tmp_path / "a.tif", lambda tile: encode_jpeg(tile)[:-2] + padding + b"\xff\xd9")
    assert np.array_equal(read_whole_slide(path), read_whole_slide(write_tiles(tmp_path / "b.tif", encode_jpeg)))


@pytest.mark.parametrize(("encode", "compression"), [(encode_jpeg, 7), (encode_j2k, 33005)])
def test_zeroed_end_of_tile_is_not_taken_for_padding(tmp_path, encode, compression):
    def encode_damaged(tile):
        stream = encode(tile)
        return stream[: len(stream) // 2] + bytes(8 * len(stream)) + b"\xff\xd9"

    with open_slide(write_tiles(tmp_path / "a.tif", encode_damaged, RGB[:128, :128], compression)) as slide:
        slide.read_region(0.5, 0, 0, 128, 128)
        assert slide.unread_boxes == [(0, 0, 128, 128)]


@pytest.mark.parametrize("bits", [8, 9, 10, 12, 14, 16])
@pytest.mark.parametrize("options", [{}, {"tile": (128, 128), "compression": "zlib"}, {"byteorder": ">"}])
def test_bit_depth_in_uint16_is_inferred(tmp_path, bits, options):
    samples = RGB.astype(np.uint16) << bits - 8
    samples[3, 3] = 0xFFFF
    tifffile.imwrite(tmp_path / "a.tif", samples, **RESOLUTION, **options)
    assert np.array_equal(read_whole_slide(tmp_path / "a.tif")[4:], RGB[4:])


@pytest.mark.parametrize(("shift", "declared_bits"), [(4, 12), (8, 12), (4, 16), (2, 14)])
def test_declared_bit_depth_is_checked_against_samples(tmp_path, shift, declared_bits):
    samples = RGB.astype(np.uint16) << shift
    tifffile.imwrite(tmp_path / "a.ome.tif", samples, metadata={"PhysicalSizeX": 0.5, "SignificantBits": declared_bits})
    write_instance(tmp_path / "a.dcm", samples, encoding="plain", BitsAllocated=16, BitsStored=declared_bits)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(samples))
    for path in tmp_path.iterdir():
        assert np.array_equal(read_whole_slide(path, mpp=0.5), RGB), path.name


def test_dim_scan_keeps_declared_bit_depth(tmp_path):
    samples = (RGB // 2).astype(np.uint16) << 4
    write_instance(tmp_path / "a.dcm", samples, encoding="plain", BitsAllocated=16, BitsStored=12)
    assert np.array_equal(read_whole_slide(tmp_path / "a.dcm"), RGB // 2)


def write_with_profile(directory, container, rgb, profile):
    if container == "dicom":
        paths = [make_dataset(OpticalPathIdentifier="1", ICCProfile=profile)]
        return write_instance(directory / "a.dcm", rgb, encoding="plain", OpticalPathSequence=paths)
    if container == "png":
        Image.fromarray(rgb).save(directory / "a.png", icc_profile=profile)
        return directory / "a.png"
    tifffile.imwrite(directory / "a.tif", rgb, tile=(128, 128), iccprofile=profile, **RESOLUTION)
    return directory / "a.tif"


@pytest.mark.parametrize(
    ("container", "decoder"), [("tiff", "tiff"), ("tiff", "openslide"), ("dicom", "auto"), ("png", "auto")]
)
def test_icc_profile_is_applied_as_littlecms_does(tmp_path, container, decoder):
    expected = np.asarray(
        ImageCms.profileToProfile(Image.fromarray(RGB), io.BytesIO(ADOBE_RGB), ImageCms.createProfile("sRGB"))
    )
    assert compute_mean_difference(expected, RGB) > 4
    path = write_with_profile(tmp_path, container, RGB, ADOBE_RGB)
    actual = read_whole_slide(path, mpp=0.5, settings=ReadingSettings(decoder=decoder))
    assert np.abs(actual.astype(int) - expected).max() <= 1
    settings = ReadingSettings(decoder=decoder, apply_icc_profile=False)
    assert np.array_equal(read_whole_slide(path, mpp=0.5, settings=settings), RGB)


@pytest.mark.parametrize(("profile", "warning_count"), [(bytes(imagecodecs.cms_profile("srgb")), 0), (b"junk" * 50, 1)])
def test_srgb_or_invalid_profile_changes_no_pixel(tmp_path, profile, warning_count):
    with open_slide(write_with_profile(tmp_path, "tiff", RGB, profile)) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 200, 300), RGB)
        assert len(slide.warnings) == warning_count
