import numpy as np
import openslide
import pytest
import tifffile

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides import writers
from tests.slides.dicom_writer import write_instance
from tests.slides.writers import compute_mean_difference, downsample_image, make_image, read_whole_slide, write_svs

RGB = make_image(384, 640)
APERIO_TILES = {
    "ycbcr-jpeg": {},
    "rgb-jpeg-without-markers": {"encode": writers.encode_unmarked_rgb_jpeg, "photometric": "rgb"},
    "rgb-j2k": {"encode": writers.encode_j2k, "compression": 33005},
    "ycbcr-j2k": {"encode": lambda tile: writers.encode_j2k(writers.convert_to_ycbcr(tile)), "compression": 33003},
    "ycbcr-422-j2k": {"encode": writers.encode_subsampled_j2k, "compression": 33003},
}


@pytest.mark.parametrize("encoding", APERIO_TILES)
def test_aperio_colors_match_openslide(tmp_path, encoding):
    rgb = make_image(200, 300)
    path = write_svs(tmp_path / "a.svs", rgb, **APERIO_TILES[encoding])
    reference = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (300, 200)))[..., :3]
    assert compute_mean_difference(reference, rgb) < 2.5
    assert compute_mean_difference(read_whole_slide(path), reference) <= (0 if "jpeg" in encoding else 0.6)
    assert np.array_equal(read_whole_slide(path, settings=ReadingSettings(decoder="openslide")), reference)


@pytest.mark.parametrize(
    ("name", "write", "vendor"),
    [
        ("a.SVS", write_svs, "aperio"),
        ("a.ndpi", writers.write_ndpi, "hamamatsu"),
        ("a.bif", writers.write_bif, "ventana"),
        ("a.tiff", writers.write_philips, "philips"),
    ],
)
def test_each_scanner_format_decodes_at_every_scale(tmp_path, name, write, vendor):
    with open_slide(write(tmp_path / f"é <b> =1.{name}", RGB)) as slide:
        assert (slide.info.format, slide.info.mpp, slide.info.mpp_source) == (vendor, (0.5, 0.5), "vendor")
        for factor in (1, 2, 4):
            expected = downsample_image(RGB, factor)
            assert compute_mean_difference(slide.read_region(0.5 * factor, 0, 0, *expected.shape[:2]), expected) < 4


@pytest.mark.parametrize(("name", "write"), [("a.mrxs", writers.write_mrxs), ("a.scn", writers.write_scn)])
def test_bounds_keep_uncropped_frame_and_unscanned_area_is_white(tmp_path, name, write):
    with open_slide(write(tmp_path / name, RGB, (256, 128))) as slide:
        assert (slide.info.bounds_origin, slide.info.mpp) == ((256, 128), (0.5, 0.5))
        pixels = slide.read_region(0.5, 0, 0, 512, 896)
    assert compute_mean_difference(pixels[128:, 256:], RGB) < 2.5
    assert pixels[:128].min() == pixels[:, :256].min() == 255


def test_each_unreadable_file_has_specific_message(tmp_path):
    original = write_svs(tmp_path / "cut.svs", RGB).read_bytes()
    files = {
        "cut.svs": (original[: len(original) // 2], "truncated"),
        "empty.svs": (b"", "truncated"),
        "alone.mrxs": (writers.encode_jpeg(RGB), "data directory is missing"),
        "text.svs": (b"not a slide", "unknown format"),
        "preview.vsi": (original, "export the slide as"),
    }
    for name, (content, message) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SlideError, match=f"{name}: .*{message}"):
            open_slide(tmp_path / name, mpp=0.5)
    with pytest.raises(SlideError, match="no such file"):
        open_slide(tmp_path / "absent.svs")


@pytest.mark.parametrize(
    ("name", "write"), [("a.svs", write_svs), ("a.ndpi", writers.write_ndpi), ("a.bif", writers.write_bif)]
)
def test_truncation_is_detected_at_any_length(tmp_path, capfd, name, write):
    path = write(tmp_path / name, RGB)
    original = path.read_bytes()
    for byte_count in (6, 100, *np.linspace(300, len(original) - 80, 12).astype(int)):
        path.write_bytes(original[:byte_count])
        with pytest.raises(SlideError, match="truncated"):
            open_slide(path)
    assert capfd.readouterr().err == ""


def test_mrxs_preview_is_not_read_as_slide(tmp_path):
    path = writers.write_mrxs(tmp_path / "a.MRXS", RGB, (0, 0))
    with pytest.raises(SlideError, match=r"rename it to a\.mrxs"):
        open_slide(path, mpp=0.5)


def test_openslide_error_is_included_in_message(tmp_path):
    path = writers.write_mrxs(tmp_path / "a.mrxs", RGB, (0, 0))
    (tmp_path / "a" / "Index.dat").unlink()
    with pytest.raises(SlideError, match=r"cannot be decoded .*Index\.dat"):
        open_slide(path)


@pytest.mark.parametrize(("name", "write"), [("a.svs", write_svs), ("a.dcm", write_instance)])
def test_damaged_header_raises_one_line_error(tmp_path, name, write):
    path = write(tmp_path / name, make_image(200, 300))
    original, rng, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(80):
        changed = np.frombuffer(original, np.uint8).copy()
        changed[rng.integers(0, 600, 3)] = rng.integers(0, 256, 3)
        path.write_bytes(changed)
        try:
            with open_slide(path, mpp=0.5) as slide:
                slide.read_region(0.5, 0, 0, 200, 300)
        except SlideError as error:
            error_count += 1
            assert str(error).startswith(str(path)) and "\n" not in str(error)
    assert error_count > 10


def test_middle_plane_of_aperio_stack_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as writer:
        for number, pixels in enumerate((RGB // 2, downsample_image(RGB, 8), RGB, RGB // 3)):
            tile = None if number == 1 else (128, 128)
            writer.write(pixels, tile=tile, description="Aperio Image Library\r\n|MPP = 0.5", metadata=None)
    assert np.array_equal(read_whole_slide(tmp_path / "a.svs"), RGB)
