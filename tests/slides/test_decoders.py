import typing
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import tifffile

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.kernels.device import CPU, Device, select_device
from gpudcis.slides import open_slide
from gpudcis.slides.base import UnsupportedFormatError
from gpudcis.slides.decoders import registry
from gpudcis.slides.decoders.registry import DECODERS
from gpudcis.slides.tile_cache import TileCache
from tests.slides import writers
from tests.slides.writers import compute_mean_difference, corrupt_tile, make_image, read_whole_slide, write_svs

RGB = make_image(771, 1283)


class FakeCudaDevice(Device):
    cuda = True


def return_unchanged(pixels, level, box):
    return pixels


def corrupt_colors(pixels, level, box):
    """Glass survives a wrong colour space better than tissue does."""
    return np.where(pixels > 250, pixels, writers.convert_to_ycbcr(pixels))


def shift_reduced_levels(pixels, level, box):
    return np.roll(pixels, level, axis=1)


def raise_not_installed(pixels, level, box):
    raise UnsupportedFormatError("it is not installed")


def fail_on_large_regions(pixels, level, box):
    if max(box.shape) > 128:
        raise RuntimeError("out of\nmemory")
    return pixels


@pytest.fixture
def install_fakes(monkeypatch):
    """Replace each library with a fake that decodes correctly, and then applies `behaviour` to the pixels."""
    decoders = {name: decoder for name, decoder in DECODERS.items() if name != "cuda-jpeg"}
    monkeypatch.setattr(registry, "DECODERS", decoders)  # A copy, because undoing a deletion would change the order.

    def install(**behaviours):
        for name, behaviour in behaviours.items():

            class Reader:
                def __init__(self, source, device, behaviour=behaviour):
                    self.tile_cache, self.behaviour = TileCache(source), behaviour

                def read_region(self, level, box):
                    return self.behaviour(self.tile_cache.read_region(level, 1, box), level, box)

                def close(self):
                    pass

            decoders[name] = decoders[name]._replace(reader=Reader)

    return install


@pytest.fixture
def svs(tmp_path):
    rgb = make_image().copy()
    rgb[:128], rgb[:, :128] = 255, 255
    return write_svs(tmp_path / "a.svs", rgb)


def test_settings_list_all_decoders():
    assert set(typing.get_args(ReadingSettings.model_fields["decoder"].annotation)) == {"auto", *DECODERS}


@pytest.mark.parametrize(
    ("first", "second", "expected_decoder"),
    [
        (return_unchanged, return_unchanged, "nvimgcodec"),
        (corrupt_colors, return_unchanged, "cucim"),
        (shift_reduced_levels, return_unchanged, "cucim"),
        (raise_not_installed, corrupt_colors, "tiff"),
    ],
)
def test_first_decoder_with_correct_colors_is_selected(svs, install_fakes, first, second, expected_decoder):
    install_fakes(nvimgcodec=first, cucim=second)
    with open_slide(svs, device=FakeCudaDevice()) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 387, 515), read_whole_slide(svs))
        assert slide.decoder == expected_decoder
    with open_slide(svs) as slide:
        assert slide.decoder == "tiff"


def test_unsupported_layout_is_decoded_on_host(tmp_path, install_fakes):
    install_fakes(nvimgcodec=return_unchanged, cucim=return_unchanged)
    tifffile.imwrite(tmp_path / "strips.tif", make_image(), **writers.RESOLUTION)
    writers.write_bif(tmp_path / "a.bif", make_image())
    for name, decoder in (("strips.tif", "tiff"), ("a.bif", "openslide")):
        with open_slide(tmp_path / name, device=FakeCudaDevice()) as slide:
            assert slide.decoder == decoder


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        (corrupt_colors, "wrong colours"),
        (raise_not_installed, "not installed"),
        (fail_on_large_regions, "out of memory"),
    ],
)
def test_requested_decoder_has_no_fallback(svs, install_fakes, behaviour, message):
    install_fakes(nvimgcodec=return_unchanged, cucim=behaviour)
    with pytest.raises(SlideError, match=f"cucim.*{message}"):
        read_whole_slide(svs, device=FakeCudaDevice(), settings=ReadingSettings(decoder="cucim"))
    with pytest.raises(SlideError, match="dicom cannot read it"):
        open_slide(svs, settings=ReadingSettings(decoder="dicom"))


def test_failed_region_falls_back_to_host(svs, install_fakes):
    install_fakes(nvimgcodec=fail_on_large_regions)
    with open_slide(svs, device=FakeCudaDevice()) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 387, 515), read_whole_slide(svs))
        assert slide.decoder == "nvimgcodec+tiff"


@pytest.mark.parametrize("corruption", ["zeros", "noise"])
def test_corrupt_tile_is_reported_with_library_decoder(svs, install_fakes, corruption):
    install_fakes(nvimgcodec=return_unchanged)
    corrupt_tile(svs, 0, 6, corruption)
    with open_slide(svs, device=FakeCudaDevice()) as slide:
        slide.read_region(0.5, 0, 0, 387, 515)
        assert slide.unread_boxes == [(128, 128, 256, 256)]


def check_library(path, decoder, device):
    """Windows on both levels, from several threads, against the host's decoder."""
    windows = [(mpp, y, x, 150, 200) for mpp in (0.5, 0.97, 2) for y in (0, 37, 41) for x in (0, 101, 119)]
    with open_slide(path, device=device, settings=ReadingSettings(decoder=decoder)) as slide, open_slide(path) as host:
        with ThreadPoolExecutor(4) as threads:
            actual = list(threads.map(lambda window: slide.read_region(*window), windows))
        for window, pixels in zip(windows, actual, strict=True):
            assert isinstance(pixels, device.xp.ndarray)
            assert compute_mean_difference(device.to_host(pixels), host.read_region(*window)) < 3
        return slide.decoder


@pytest.mark.skipif(find_spec("cucim") is None, reason="needs a cuda extra, but no GPU")
@pytest.mark.parametrize("decoder", ["nvimgcodec", "cucim"])
def test_libraries_match_host_on_cpu(tmp_path, decoder):
    path = write_svs(tmp_path / "é a.svs", RGB)
    assert check_library(path, decoder, CPU) == decoder
    corrupt_tile(path, 0, 12, "noise")
    assert check_library(path, decoder, CPU) == f"{decoder}+tiff"


@pytest.fixture
def gpu():
    device = select_device("auto")
    if not device.cuda:
        pytest.skip("needs a GPU")
    return device


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["cuda-jpeg", "nvimgcodec", "cucim", "cucim-cuda", "tiff", "openslide"])
def test_each_decoder_matches_host_on_gpu(tmp_path, gpu, decoder):
    assert check_library(write_svs(tmp_path / "a.svs", make_image(768, 1280)), decoder, gpu) == decoder


@pytest.mark.gpu
def test_unmarked_rgb_tiles_keep_colors_on_gpu(tmp_path, gpu):
    path = write_svs(tmp_path / "a.svs", RGB, encode=writers.encode_unmarked_rgb_jpeg, photometric="rgb")
    assert check_library(path, "auto", gpu) == "cuda-jpeg"


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["cuda-jpeg", "nvimgcodec", "cucim", "cucim-cuda"])
def test_decoder_gives_real_aperio_colors_or_is_rejected(data, gpu, decoder):
    path = data / "formats" / "aperio-jpeg-rgb.svs"
    try:
        assert check_library(path, decoder, gpu) == decoder
    except SlideError as error:
        assert decoder == "cucim-cuda" and "wrong colours" in str(error)


@pytest.mark.parametrize(
    "tile", [b"", writers.encode_jpeg(np.full((128, 128, 3), 255, np.uint8))], ids=["empty", "blank"]
)
def test_lost_tile_is_reported_with_library_decoder(tmp_path, install_fakes, tile):
    install_fakes(nvimgcodec=return_unchanged)
    lost = writers.split_into_tiles(RGB)[1]
    encode = lambda pixels: tile if np.array_equal(pixels, lost) else writers.encode_jpeg(pixels)  # noqa: E731
    with open_slide(write_svs(tmp_path / "a.svs", RGB, encode=encode), device=FakeCudaDevice()) as slide:
        slide.read_region(0.5, 0, 0, 387, 515)
        assert (slide.decoder, slide.unread_boxes) == ("nvimgcodec+tiff", [(128, 0, 256, 128)])
