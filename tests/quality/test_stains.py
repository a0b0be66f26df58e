import cv2
import numpy as np
import pytest

from tests.quality.degradations import (
    PENS,
    SHAPE,
    add_noise,
    apply_tint,
    fade_stain,
    fill_mask,
    make_blank_slide,
    make_disk_mask,
    make_line_mask,
    replace_stains,
)

DAB, COUNTERSTAIN = np.array([0.6, 1.2, 1.7]), np.array([1.0, 0.95, 0.45])


def convert_to_grey(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def add_vignetting(rgb):
    y, x = np.ogrid[-1 : 1 : SHAPE[0] * 1j, -1 : 1 : SHAPE[1] * 1j]
    return (rgb * (1 - 0.15 * (x * x + y * y)).astype(np.float32)[..., None]).astype(np.uint8)


def add_partial_dab(rgb):
    negative, positive = (replace_stains(rgb, nuclei, COUNTERSTAIN / 8) for nuclei in (COUNTERSTAIN, DAB))
    return np.where(make_disk_mask([(900, 800)], 300)[..., None], positive, negative)


UNSUPPORTED_STAINS = {
    "fluorescence": lambda rgb: (255 - rgb[..., [2, 1, 0]]) // np.array([4, 2, 1], np.uint8),
    "greyscale": convert_to_grey,
    "greyscale as RGB": lambda rgb: add_noise(np.dstack([convert_to_grey(rgb)] * 3), 1),
    "DAB in nuclei": lambda rgb: replace_stains(rgb, DAB, COUNTERSTAIN / 8),
    "DAB in cytoplasm": lambda rgb: replace_stains(rgb, COUNTERSTAIN, DAB / 2),
    "DAB in part": add_partial_dab,
    "DAB negative": lambda rgb: replace_stains(rgb, COUNTERSTAIN, COUNTERSTAIN / 8),
}
BLANK_SLIDES = {
    "white": lambda: make_blank_slide(255),
    "grey": lambda: make_blank_slide(200),
    "noisy": lambda: add_noise(make_blank_slide(225), 10),
    "vignetted": lambda: add_noise(add_vignetting(make_blank_slide()), 2),
    "dusty": lambda: fill_mask(
        make_blank_slide(), make_disk_mask(np.random.default_rng(0).uniform(0, 2000, (150, 2)), 15), (70, 65, 60)
    ),
    "red pen": lambda: add_noise(
        apply_tint(make_blank_slide(), make_line_mask([(300, 300), (900, 900), (1700, 500)], 300), PENS["red"], 81), 2
    ),
    "blue pen on pure white": lambda: fill_mask(make_blank_slide(255), make_disk_mask([(900, 800)], 500), PENS["blue"]),
}
HARMLESS_CHANGES = {
    "grey glass beside unscanned white": lambda rgb: fill_mask(
        cv2.convertScaleAbs(rgb, alpha=200 / 244),
        make_line_mask([(0, 0), (2000, 0), (2000, 1600)], 512),
        (255, 255, 255),
    ),
    "vignetted": add_vignetting,
    "very pale": lambda rgb: fade_stain(rgb, 0.15),
}


@pytest.mark.parametrize("case", UNSUPPORTED_STAINS)
def test_unsupported_stain_fails(analyse_rgb, slide_rgb, case):
    result = analyse_rgb(UNSUPPORTED_STAINS[case](slide_rgb))
    assert result.status == "failed" and "not H&E" in result.error


@pytest.mark.parametrize("case", BLANK_SLIDES)
def test_blank_slide_has_no_tissue(analyse_rgb, case):
    result = analyse_rgb(BLANK_SLIDES[case]())
    assert (result.status, result.score) == ("no_tissue", None)


@pytest.mark.parametrize("case", HARMLESS_CHANGES)
def test_tissue_area_is_invariant(analyse_rgb, slide_rgb, clean_result, case):
    result = analyse_rgb(HARMLESS_CHANGES[case](slide_rgb))
    assert result.status == "ok" and not any(result.excluded_mm2.values())
    assert result.tissue_mm2 == pytest.approx(clean_result.tissue_mm2, rel=0.05)


def test_half_strength_stain_keeps_faint_tissue(analyse_rgb, slide_rgb):
    typical, pale = (analyse_rgb(fade_stain(slide_rgb, strength)) for strength in (0.45, 0.22))
    assert pale.tissue_mm2 == pytest.approx(typical.tissue_mm2, rel=0.03)


def test_stain_over_paleness_limit_fails(analyse_rgb, slide_rgb):
    result = analyse_rgb(fade_stain(slide_rgb, 0.05))
    assert result.status == "failed" and "too pale" in result.error
