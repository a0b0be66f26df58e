from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import create_array_slide, open_slide
from gpudcis.slides import slide as slide_module
from gpudcis.slides.formats.tiff import TiffSource
from tests.slides.writers import (
    compute_mean_difference,
    corrupt_tile,
    downsample_image,
    make_image,
    read_whole_slide,
    write_svs,
)

RGB = make_image(771, 1283)
BOTH_DECODERS = pytest.mark.parametrize("settings", [ReadingSettings(), ReadingSettings(decoder="openslide")])


@pytest.fixture(scope="module")
def svs(tmp_path_factory):
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", RGB, factors=(1, 4, 16))


@BOTH_DECODERS
@pytest.mark.parametrize("mpp", [0.4, 0.5, 0.97, 2, 3.88])
def test_pixels_do_not_depend_on_region_or_thread(svs, monkeypatch, settings, mpp):
    original = np.pad(
        read_whole_slide(svs, mpp, settings=settings), ((40, 200), (40, 200), (0, 0)), constant_values=255
    )
    monkeypatch.setattr(slide_module, "MAX_CHUNK_SIDE", 100)
    limits = (len(original) - 200, original.shape[1] - 200, 160, 160)
    windows = np.random.default_rng(0).integers((-40, -40, 1, 1), limits, (24, 4))
    with open_slide(svs, settings=settings) as slide, ThreadPoolExecutor(4) as threads:
        actual = list(threads.map(lambda window: slide.read_region(mpp, *window), windows))
    for (y, x, height, width), pixels in zip(windows, actual, strict=True):
        assert np.array_equal(pixels, original[y + 40 : y + 40 + height, x + 40 : x + 40 + width])


@BOTH_DECODERS
@pytest.mark.parametrize("factor", [2, 4, 8, 16])
def test_odd_sizes_shift_no_level(svs, settings, factor):
    """The far corner, where a downsample of 4.012, if used unrounded, would shift most of a pixel."""
    expected = downsample_image(RGB, factor)
    actual = read_whole_slide(svs, factor / 2, settings=settings)[: len(expected), : expected.shape[1]]
    assert compute_mean_difference(actual[-30:, -30:], expected[-30:, -30:]) < 4


@pytest.mark.parametrize(
    ("mpp", "level", "downsample"), [(0.5, 0, 1), (0.97, 0, 2), (1.95, 1, 1), (4, 1, 2), (16, 2, 2)]
)
def test_coarsest_sufficient_level_is_decoded(svs, monkeypatch, mpp, level, downsample):
    used, tile, slide = set(), TiffSource.read_tile, open_slide(svs)
    monkeypatch.setattr(TiffSource, "read_tile", lambda self, *key: used.add((key[0], key[3])) or tile(self, *key))
    with slide:
        slide.read_region(mpp, 0, 0, *slide.get_shape(mpp))
    assert used == {(level, downsample)}


@BOTH_DECODERS
@pytest.mark.parametrize("corruption", ["zeros", "noise"])
def test_corrupt_tile_is_reported_and_affects_no_other(svs, tmp_path, settings, corruption):
    path = tmp_path / "a.svs"
    path.write_bytes(svs.read_bytes())
    corrupt_tile(path, 0, 12, corruption)
    with open_slide(path, settings=settings) as slide:
        actual = slide.read_region(0.5, 0, 0, 771, 1283)
        [(left, top, right, bottom)] = slide.unread_boxes
    assert left <= 128 and top <= 128 and 256 <= right <= 512 and 256 <= bottom <= 512
    expected = read_whole_slide(svs)
    expected[top:bottom, left:right] = 255
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_lost_reduced_tile_is_rebuilt(tmp_path, fault):
    rgb = make_image(640, 768)
    path = write_svs(tmp_path / "a.svs", rgb, omit={(1, 1)} if fault == "missing" else ())
    if fault == "corrupt":
        corrupt_tile(path, 2, 1, "noise")
    with open_slide(path) as slide:
        assert compute_mean_difference(slide.read_region(4, 0, 0, 80, 96), downsample_image(rgb, 8)) < 3
        assert slide.unread_boxes == []


def test_array_slide_resamples_by_area():
    with create_array_slide(RGB, 0.5) as slide:
        assert np.array_equal(slide.read_region(0.5, 10, 20, 30, 40), RGB[10:40, 20:60])
        expected = cv2.resize(RGB[:700, :1200], (480, 280), interpolation=cv2.INTER_AREA)
        assert compute_mean_difference(slide.read_region(1.25, 0, 0, 280, 480), expected) < 1
    with pytest.raises(SlideError, match="uint8"):
        create_array_slide(RGB[..., 0], 0.5)
