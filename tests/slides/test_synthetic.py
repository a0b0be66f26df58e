import cv2
import numpy as np

from gpudcis.diagnostics.synthetic import draw_image, draw_slide
from tests.slides.writers import compute_mean_difference, read_whole_slide


def test_file_matches_image_and_lesions_lie_inside_outlines(tmp_path):
    rgb, ducts = draw_image(size_mm=0.5, seed=3)
    assert draw_slide(tmp_path / "a.tif", size_mm=0.5, seed=3) == ducts
    assert compute_mean_difference(read_whole_slide(tmp_path / "a.tif"), rgb) < 5
    lesions = [np.array(duct.outline.exterior.coords, np.int32) for duct in ducts if duct.is_dcis]
    inside = cv2.fillPoly(np.zeros(rgb.shape[:2], np.uint8), lesions, 1) > 0
    assert rgb[inside, 0].mean() < rgb[~inside, 0].mean() - 30
