import cv2
import numpy as np
import pytest

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts import find_ducts
from gpudcis.tissue.cavities import compute_duct_points
from gpudcis.tissue.tissue_map import TissueClass, TissueMap


def compute_duct_areas_mm2(class_map):
    centres = (np.argwhere(class_map[1::3, 1::3] == TissueClass.EPITHELIUM)[:, ::-1] * 12 + 6).astype(np.float32)
    centres += np.random.default_rng(0).uniform(-2, 2, centres.shape).astype(np.float32)
    settings = AnalysisSettings()
    points = compute_duct_points(TissueMap(class_map, 4.0, centres, None, None), settings)
    return [duct.area / 1e6 for duct in find_ducts(points, (1200, 1200), settings)]


def make_duct(inside, wall=8):
    class_map = np.full((300, 300), TissueClass.STROMA, np.uint8)
    cv2.circle(class_map, (150, 150), 60, int(TissueClass.EPITHELIUM), -1)
    cv2.circle(class_map, (150, 150), 60 - wall, int(inside), -1)
    return class_map


DUCT_MM2 = np.pi * 0.24**2


@pytest.mark.parametrize("inside", [TissueClass.GLASS, TissueClass.NECROSIS])
def test_thin_broken_ring_is_one_region_with_its_centre(inside):
    class_map = make_duct(inside, wall=4)
    breaks = np.zeros(class_map.shape, bool)
    breaks[140:160] = breaks[:, 140:160] = True
    class_map[breaks & (class_map == TissueClass.EPITHELIUM)] = TissueClass.STROMA
    assert compute_duct_areas_mm2(class_map) == [pytest.approx(DUCT_MM2, rel=0.12)]


def test_duct_open_to_glass_keeps_its_lumen():
    class_map = make_duct(TissueClass.GLASS)
    class_map[195:] = TissueClass.GLASS
    assert compute_duct_areas_mm2(class_map) == [pytest.approx(0.9 * DUCT_MM2, rel=0.12)]


def test_glass_around_fragment_is_not_lumen():
    class_map = make_duct(TissueClass.EPITHELIUM)
    class_map[class_map == TissueClass.STROMA] = TissueClass.GLASS
    assert compute_duct_areas_mm2(class_map) == [pytest.approx(DUCT_MM2, rel=0.1)]


def test_fat_beside_duct_is_not_lumen():
    class_map = make_duct(TissueClass.EPITHELIUM)
    cv2.circle(class_map, (235, 150), 25, int(TissueClass.GLASS), -1)
    assert compute_duct_areas_mm2(class_map) == [pytest.approx(DUCT_MM2, rel=0.1)]
