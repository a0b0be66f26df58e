import numpy as np
import openslide
import pytest

from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from gpudcis.slides.discovery import find_slides
from tests.slides.writers import compute_mean_difference, read_whole_slide


@pytest.fixture(scope="module")
def formats(data):
    return data / "formats"


@pytest.mark.parametrize(("name", "mpp"), [("aperio-jpeg-rgb.svs", None), ("aperio-j2k-no-mpp.svs", 0.499)])
def test_aperio_pixels_match_openslide(formats, name, mpp):
    reference = openslide.OpenSlide(formats / name).read_region((900, 1000), 0, (500, 400))
    with open_slide(formats / name, mpp=mpp) as slide:
        assert np.array_equal(slide.read_region(0.499, 1000, 900, 400, 500), np.asarray(reference)[..., :3])


@pytest.mark.parametrize(
    ("name", "mpp"), [("wrong-resolution-tag.tiff", 0.499), ("webp-tiles.tiff", 0.499), ("dicom/ybr-full", None)]
)
def test_converted_copies_match_original(formats, name, mpp):
    assert (
        compute_mean_difference(
            read_whole_slide(formats / name, 4, mpp=mpp), read_whole_slide(formats / "aperio-jpeg-rgb.svs", 4)
        )
        < 5
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aperio-j2k-no-mpp.svs", "no pixel size.*--mpp"),
        ("wrong-resolution-tag.tiff", "cannot be right.*--mpp"),
        ("webp-tiles.tiff", "cannot be right.*--mpp"),
        ("dicom/too-coarse", "29 µm/px is too coarse"),
    ],
)
def test_unusable_pixel_size_is_rejected(formats, name, message):
    with pytest.raises(SlideError, match=message):
        open_slide(formats / name)


def test_qupath_export_has_expected_mpp_and_color(formats):
    with open_slide(formats / "qupath-export.ome.tif") as slide:
        assert slide.info.mpp == pytest.approx((0.2271, 0.2271), abs=1e-4)
        red, green, blue = slide.read_region(1, 0, 0, 250, 250).mean((0, 1))
    assert green < red < blue


def test_formats_directory_holds_eight_slides(formats):
    assert len(find_slides(formats)) == 8
