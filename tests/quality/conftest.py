import cv2
import numpy as np
import pytest
import tifffile

from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.pipeline.detector import Detector
from tests.quality.degradations import BORDER, make_blank_slide


@pytest.fixture(scope="session")
def synthetic_slide():
    return draw_image(size_mm=(1.4, 1.0), seed=2)


@pytest.fixture(scope="session")
def slide_rgb(synthetic_slide):
    """The synthetic section at 1 µm/px, with a border of glass."""
    section_mask = cv2.resize(synthetic_slide[0], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    rgb = make_blank_slide(np.median(section_mask[:10], axis=(0, 1)))
    rgb[BORDER:-BORDER, BORDER:-BORDER] = section_mask
    rgb.flags.writeable = False
    return rgb


@pytest.fixture(scope="session")
def section_mask(slide_rgb):
    stained = (cv2.blur(slide_rgb[..., 1], (9, 9)) < 215).view(np.uint8)
    outlines, _ = cv2.findContours(stained, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.fillPoly(np.zeros_like(stained), [max(outlines, key=cv2.contourArea)], 1) > 0


@pytest.fixture(scope="session")
def detector():
    return Detector(device="cpu", threads=1)


@pytest.fixture(scope="session")
def analyse_rgb(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("quality") / "slide.tif"

    def analyse_rgb(rgb, detector=detector):
        tifffile.imwrite(path, rgb, tile=(256, 256))
        return detector.analyse(path, mpp=1.0)

    return analyse_rgb


@pytest.fixture(scope="session")
def clean_result(analyse_rgb, slide_rgb):
    return analyse_rgb(slide_rgb)
