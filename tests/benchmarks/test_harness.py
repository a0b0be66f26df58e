import json
import sys

import cv2
import numpy as np
import openslide
import pytest

from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.formats import FORMATS
from benchmarks.slides import SlideDesign, build_slide, get_cached_slide
from benchmarks.targets import format_targets
from benchmarks.tissue import PATCH_UM, Patch, extract_patches, find_source_images
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.slides import open_slide

IDENTITY_TABLE = np.repeat(np.arange(256, dtype=np.uint8)[:, None, None], 3, axis=2)
COLOURS = [(200, 90, 160), (110, 50, 140)]
PATCHES = [
    Patch(lambda side_px, colour=colour: np.full((side_px, side_px, 3), colour, np.uint8), IDENTITY_TABLE, 1, index)
    for index, colour in enumerate(COLOURS)
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A data directory with one strongly and one weakly stained image, and one of glass."""
    directory = tmp_path_factory.mktemp("data")
    (directory / "ducts/images").mkdir(parents=True)
    bgr = draw_image(size_mm=0.95)[0][..., ::-1]
    for name, image in (("dark", bgr), ("pale", 244 * (bgr / 244) ** 0.5), ("glass", np.full_like(bgr, 244))):
        cv2.imwrite(str(directory / f"ducts/images/{name}.jpg"), image.astype(np.uint8))
    return directory


def read_overview(path):
    with openslide.OpenSlide(path) as slide:
        assert slide.level_downsamples == (1, 4, 16)
        return np.asarray(slide.read_region((0, 0), 2, slide.level_dimensions[2]))[..., :3].astype(int)


@pytest.mark.parametrize("format_name", FORMATS)
def test_openslide_and_gpudcis_read_built_slide(tmp_path, format_name):
    design = SlideDesign(6 * (PATCH_UM / 1000) ** 2, patch_px=1024, format_name=format_name)
    path = tmp_path / f"slide{FORMATS[format_name].suffix}"
    build_slide(path, design, PATCHES)
    overview = read_overview(path)
    for colour in COLOURS:
        assert (np.abs(overview - colour).max(axis=2) < 25).sum() / 64**2 == pytest.approx(3, abs=0.2)
    with open_slide(path) as slide:
        assert slide.info.mpp == pytest.approx((design.mpp,) * 2)
        assert (slide.decoder == "openslide") == (format_name == "mirax")
        for factor in (1, 4):
            pixels = slide.read_region(design.mpp * factor, 0, 0, *slide.get_shape(design.mpp * factor))
            step = 16 // factor
            assert np.abs(pixels[step // 2 :: step, step // 2 :: step] - overview).mean() < 2


def test_sheet_is_one_component_with_requested_area(tmp_path):
    build_slide(tmp_path / "slide.svs", SlideDesign(9, patch_px=1024, sheet_fraction=0.7), PATCHES)
    is_epithelium = read_overview(tmp_path / "slide.svs")[..., 0] < 150
    _, _, statistics, _ = cv2.connectedComponentsWithStats(is_epithelium.view(np.uint8))
    assert 7 <= statistics[1:, cv2.CC_STAT_AREA].max() / 64**2 + 0.1 <= 8.2


def test_extract_patches_normalises_stain_and_drops_glass(data_directory):
    first, second = (patch.render(128).astype(int) for patch in extract_patches(find_source_images(data_directory)))
    assert np.abs(first - second).mean() < 3


def test_cached_slide_is_reused_until_design_changes(tmp_path, data_directory):
    def get_slide(tissue_mm2):
        return get_cached_slide("a", SlideDesign(tissue_mm2, 1024), find_source_images(data_directory), tmp_path)

    first = get_slide(1)
    modified_ns = first.stat().st_mtime_ns
    assert get_slide(1).stat().st_mtime_ns == modified_ns
    assert list(tmp_path.glob("*/*")) != [get_slide(2)]
    assert not first.exists()


def test_main_times_slide_and_skips_case_without_its_option(tmp_path, data_directory, capsys):
    options = ["--device", "cpu", "--scale", "0.05", "--data", data_directory, "--cache", tmp_path / "cache"]
    assert main(["biopsy", "baseline", *map(str, options), "--json", str(tmp_path / "figures.json")]) == 0
    assert "skipped: needs --baseline" in capsys.readouterr().out
    figures = json.loads((tmp_path / "figures.json").read_text())["cases"]["biopsy"]
    assert 0.4 < figures["tissue_mm2"] < 0.9
    assert figures["stages"].keys() >= {"tissue", "report"}


def test_failed_command_raises_instead_of_returning_time(monkeypatch):
    monkeypatch.setattr(timing, "GPUDCIS_COMMAND", (sys.executable, "-c", "raise SystemExit('broken')"))
    with pytest.raises(timing.CaseFailedError, match="broken"):
        timing.time_help()


def test_format_targets_uses_device_limits_and_measured_cases():
    measurements = {"reference": {"seconds": 20}, "baseline": {"seconds": 40}}
    assert [line.split()[-1] for line in format_targets(measurements, "cpu")] == ["met", "MISSED"]
    assert [line.split()[-4:] for line in format_targets(measurements, "cuda")] == [["at", "most", "1:", "MISSED"]]
