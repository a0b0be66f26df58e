import pytest
import tifffile

from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides.writers import make_image, write_svs

RGB = make_image(128, 128)


@pytest.mark.parametrize(
    ("stated", "default_mpp", "expected"),
    [
        (None, 0.25, (0.25, "override")),
        ("353", 0.25, (0.25, "override")),
        ("0.005", 0.25, (0.25, "override")),
        ("0.467", 0.5, (0.467, "vendor")),
        ("0.5", 0.55, (0.5, "vendor")),
    ],
)
def test_default_mpp_is_used_only_without_usable_value(tmp_path, stated, default_mpp, expected):
    with open_slide(write_svs(tmp_path / "a.svs", RGB, mpp=stated), default_mpp=default_mpp) as slide:
        assert (slide.info.mpp[0], slide.info.mpp_source) == expected


@pytest.mark.parametrize("stated", ["0.467", "0.22", "4"])
def test_contradicting_default_mpp_fails_and_override_does_not(tmp_path, stated):
    path = write_svs(tmp_path / "a.svs", RGB, mpp=stated)
    with pytest.raises(SlideError, match=f"states {stated} µm/px but --mpp is 0.25.*manifest"):
        open_slide(path, default_mpp=0.25)
    with open_slide(path, mpp=0.9, default_mpp=0.25) as slide:
        assert (slide.info.mpp, slide.info.mpp_source) == ((0.9, 0.9), "override")


def test_default_mpp_is_compared_with_both_axes(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, resolution=(20000, 40000), resolutionunit="centimeter")
    with pytest.raises(SlideError, match=r"0\.5 × 0\.25 µm/px"):
        open_slide(tmp_path / "a.tif", default_mpp=0.5)
