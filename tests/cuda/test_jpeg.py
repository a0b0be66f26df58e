"""The CUDA JPEG decoder against libjpeg-turbo."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image
from scipy import ndimage

from gpudcis.config.reading import ReadingSettings
from gpudcis.kernels.jpeg import EncodedTiles, decode_tiles, parse_header
from gpudcis.slides import open_slide
from gpudcis.slides.decoders import cuda_jpeg
from gpudcis.utils.geometry import Box
from tests.slides.writers import write_svs

SHAPE = (32, 48)


def make_image(seed, shape=SHAPE):
    """Smooth colour with noise and saturated edges, so that long codes, zero runs and clamping all occur."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.normal(128, 900, (*shape, 3)), (3, 3, 0))
    return (
        (smooth + rng.normal(0, 40, smooth.shape) * (np.arange(shape[1]) % 32 < 12)[:, None]).clip(0, 255).astype("B")
    )


def encode_tile(rgb, **options):
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, "JPEG", **options)
    return stream.getvalue()


def decode_row(device, tiles, downsample=1, is_ycbcr=True):
    lengths = np.array([len(tile) for tile in tiles], np.int32)
    spans = np.column_stack([lengths.cumsum(dtype=np.int32) - lengths, lengths])[None]
    encoded = EncodedTiles(np.frombuffer(b"".join(tiles), np.uint8), spans)
    box = Box(0, 0, SHAPE[0] // downsample, len(tiles) * SHAPE[1] // downsample)
    rgb, is_valid = decode_tiles(device, parse_header(tiles[0], None), encoded, box, downsample, is_ycbcr)
    return np.split(device.to_host(rgb), len(tiles), axis=1), is_valid[0]


@pytest.mark.parametrize("downsample", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": "4:4:4", "quality": 98},
        {"subsampling": "4:2:2", "quality": 70},
        {"subsampling": "4:2:0", "quality": 85, "restart_marker_blocks": 2},
        {"subsampling": "4:2:0", "quality": 30},
        {"keep_rgb": True, "quality": 80, "restart_marker_blocks": 1},
    ],
    ids=str,
)
def test_pixels_are_identical_to_libjpeg(gpu_in_each_thread_order, options, downsample):
    tiles = [encode_tile(make_image(seed), **options) for seed in range(9)]
    actual, is_valid = decode_row(gpu_in_each_thread_order, tiles, downsample, "keep_rgb" not in options)
    size = {"min_height": SHAPE[0] // downsample, "min_width": SHAPE[1] // downsample}
    assert is_valid.all()
    np.testing.assert_array_equal(actual, [simplejpeg.decode_jpeg(tile, **size) for tile in tiles])


def test_no_tile_that_libjpeg_rejects_is_valid(gpu):
    rng, tile = np.random.default_rng(0), encode_tile(make_image(0), quality=80)
    tiles = [tile, b"", tile[:-2], tile[:700], encode_tile(make_image(0), quality=50)]
    for start in rng.integers(0, len(tile) - 20, 60):
        length = rng.integers(1, 20)
        tiles.append(tile[:start] + rng.choice([rng.bytes(length), b"\xff" * length]) + tile[start + length :])
    _, is_valid = decode_row(gpu, tiles)
    assert is_valid[:5].tolist() == [True, False, False, False, False]
    for index in np.flatnonzero(is_valid):
        assert simplejpeg.decode_jpeg(tiles[index], strict=True).shape == (*SHAPE, 3)


@pytest.mark.parametrize("options", [{"progressive": True}, {"subsampling": "4:2:0"}])
def test_unsupported_streams_have_no_header(options):
    assert parse_header(encode_tile(make_image(0, (24, 24)), **options), None) is None
    assert parse_header(b"\xff\xd8\xff\xdb\x00", None) is None


def read_everything(path, device, decoder):
    with open_slide(path, device=device, settings=ReadingSettings(decoder=decoder)) as slide:
        mpps = [slide.info.mpp[0] * factor for factor in (1, 2.17, 8.7)]
        images = [device.to_host(slide.read_region(mpp, 3, 5, *slide.get_shape(mpp))) for mpp in mpps]
        return images, slide.unread_boxes, slide.decoder


def assert_same_as_host(path, device):
    expected, expected_unread, _ = read_everything(path, device, "tiff")
    actual, actual_unread, decoder = read_everything(path, device, "auto")
    assert (decoder, actual_unread) == ("cuda-jpeg", expected_unread)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)
    return actual_unread


@pytest.mark.parametrize("max_batch_bytes", [1, 1 << 28])
def test_slide_with_corrupt_tile_matches_host(gpu, tmp_path, monkeypatch, max_batch_bytes):
    monkeypatch.setattr(cuda_jpeg, "MAX_BATCH_BYTES", max_batch_bytes)
    path = write_svs(tmp_path / "a.svs", make_image(0, (300, 400)))
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 50] = b"\xff\xc4" * 25
    path.write_bytes(content)
    assert assert_same_as_host(path, gpu)


@pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_real_aperio_rgb_tiles_match_host(gpu, data):
    assert not assert_same_as_host(data / "formats" / "aperio-jpeg-rgb.svs", gpu)
