import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

from gpudcis.models.network import NetworkClass
from gpudcis.report.slide_reader import LazySlideReader
from gpudcis.result import DisplayClass
from gpudcis.server.evidence import EvidenceMeter
from gpudcis.slides.info import SlideInfo

SIDE_UM, RADIUS_UM = 320, 140
DEBRIS = (190, 90, 130)
GLASS, CYTOPLASM, NUCLEUS, EOSIN = (245, 245, 245), (205, 160, 205), (80, 45, 130), (225, 130, 170)


class FakeNetwork:
    """Calls everything in the colour `DEBRIS` necrosis."""

    def predict_probabilities(self, device, rgb, density_table):
        is_debris = np.abs(rgb.astype(int) - DEBRIS).max(axis=2) < 10
        probabilities = np.zeros((len(NetworkClass), len(rgb) // 16, rgb.shape[1] // 16), np.uint8)
        probabilities[NetworkClass.NECROSIS] = 255 * is_debris.reshape(len(rgb) // 16, 16, -1, 16).mean(axis=(1, 3))
        return probabilities


def measure_duct(directory, diameters_um=(7,), mpp=0.5, lumens=(), necrosis_radius_um=0):
    """Draw a round duct in stroma and measure it. Each of `lumens` is an ellipse: x, y and its two semi-axes in µm."""
    side = round(SIDE_UM / mpp)
    rgb, classes = np.full((side, side, 3), EOSIN, np.uint8), np.full((side, side), DisplayClass.OTHER, np.uint8)

    def fill_ellipse(x, y, axes, color, display_class):
        center, axes = (np.rint(np.divide(pair, mpp) * 16).astype(int).tolist() for pair in ((x, y), axes))
        cv2.ellipse(rgb, center, axes, 0, 0, 360, color, -1, cv2.LINE_AA, 4)
        cv2.ellipse(classes, center, axes, 0, 0, 360, int(display_class), -1, cv2.LINE_8, 4)

    middle = SIDE_UM / 2
    fill_ellipse(middle, middle, (RADIUS_UM,) * 2, CYTOPLASM, DisplayClass.EPITHELIUM)
    rng = np.random.default_rng(0)
    for x, y in np.mgrid[0:SIDE_UM:16, 0:SIDE_UM:16].reshape(2, -1).T + rng.uniform(-1, 1, (400, 2)):
        if np.hypot(x - middle, y - middle) < RADIUS_UM - 8:
            fill_ellipse(x, y, (rng.choice(diameters_um) / 2,) * 2, NUCLEUS, DisplayClass.EPITHELIUM)
    for x, y, *axes in lumens:
        fill_ellipse(x, y, axes, GLASS, DisplayClass.GLASS)
    if necrosis_radius_um:
        fill_ellipse(middle, middle, (necrosis_radius_um,) * 2, DEBRIS, DisplayClass.OTHER)
    rgb[: side // 16], classes[: side // 16] = GLASS, DisplayClass.GLASS
    Image.fromarray(rgb).save(path := directory / "duct.png", compress_level=1)
    with LazySlideReader(path, SlideInfo(side, side, (mpp, mpp), "override", "png"), {}) as reader:
        return EvidenceMeter(reader, rgb, classes, FakeNetwork()).measure_outline(
            shapely.Point(side / 2, side / 2).buffer(RADIUS_UM / mpp)
        )


@pytest.mark.parametrize(("diameter_um", "mpp"), [(6, 0.5), (8, 0.25), (11, 0.5)])
def test_nuclear_diameter_is_in_micrometres(tmp_path, diameter_um, mpp):
    evidence = measure_duct(tmp_path, (diameter_um,), mpp)
    assert evidence.nuclear_diameter_um == pytest.approx(diameter_um, abs=0.8)
    assert evidence.nuclear_diameter_sd_um < 0.6
    assert (evidence.necrosis_percent, evidence.lumen_count, evidence.lumen_roundness) == (0, 0, None)


def test_nuclear_spread_is_the_standard_deviation(tmp_path):
    assert measure_duct(tmp_path, (6, 11)).nuclear_diameter_sd_um == pytest.approx(2.5, abs=0.5)


def test_central_necrosis_is_a_percentage_of_the_area(tmp_path):
    evidence = measure_duct(tmp_path, necrosis_radius_um=RADIUS_UM / 2)
    assert (evidence.necrosis_percent, evidence.lumen_count) == (pytest.approx(25, abs=3), 0)


def test_round_lumens_differ_from_slits(tmp_path):
    round_lumens = measure_duct(tmp_path, lumens=[(x, 160, 20, 20) for x in (90, 160, 230)])
    assert (round_lumens.lumen_count, round_lumens.necrosis_percent) == (3, 0)
    assert round_lumens.lumen_diameter_um == pytest.approx(40, abs=3)
    assert round_lumens.lumen_percent == pytest.approx(100 * 3 * 20**2 / RADIUS_UM**2, abs=1)
    assert round_lumens.lumen_roundness > 0.9
    assert measure_duct(tmp_path, lumens=[(160, 160, 70, 5)]).lumen_roundness < 0.35
