import re
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import shapely
from PIL import Image

from gpudcis.annotations.annotation import get_class_color
from gpudcis.report import load_result, read_summary_row, write_worklist
from gpudcis.result import DisplayClass, ResultImages
from tests.report.printing import print_page
from tests.report.samples import (
    SLIDE,
    make_failed_result,
    make_no_tissue_result,
    make_region,
    make_result,
    write_sample,
)

PINK, NAVY = (230, 180, 210), (40, 40, 120)


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_report(result, **options):
        page = open_page(write_sample(result, tmp_path, **options) / "report.html")
        if result.pictures:
            page.wait_for_selector(".stage svg", state="hidden")
        return page

    return open_report


def make_patterned_result():
    """Pink, but for navy epithelium under the first region and an excluded corner."""
    tissue, overview = np.full((375, 500), DisplayClass.OTHER, np.uint8), np.full((375, 500, 3), PINK, np.uint8)
    tissue[50:125, 50:125], overview[50:125, 50:125] = DisplayClass.EPITHELIUM, NAVY
    tissue[:100, 400:] = DisplayClass.EXCLUDED
    return make_result(pictures=ResultImages(tissue, overview), excluded_mm2={"ink": 0.16})


def capture_canvas(page):
    return np.array(Image.open(BytesIO(page.locator("canvas").screenshot())).convert("RGB")).astype(int)


def get_center_pixel(pixels):
    return pixels[pixels.shape[0] // 2, pixels.shape[1] // 2]


def measure_bar_pixels_per_um(scale):
    length, unit = scale.inner_text().split()
    width = scale.evaluate("element => parseFloat(getComputedStyle(element, '::after').width)")
    return width / (float(length) * {"µm": 1, "mm": 1000}[unit])


@pytest.mark.parametrize(
    ("result", "headings"),
    [
        (make_failed_result(), ["Analysis failed: this slide has no result"]),
        (make_no_tissue_result(), ["No tissue found: this slide has no result"]),
        (make_result([make_region(0, 0, invasive=0.9)]), ["Flagged for invasive carcinoma"]),
        (
            make_result([make_region(0, 0, score=0.9, invasive=0.9)]),
            ["Flagged for DCIS", "Flagged for invasive carcinoma"],
        ),
        (make_result([], warnings=["Pale."]), ["No region flagged, with warnings"]),
    ],
)
def test_verdict(open_report, result, headings):
    page = open_report(result)
    assert page.locator("#verdict h2").all_inner_texts() == headings
    assert "no dcis" not in page.inner_text("body").lower()
    assert all(text in page.inner_text("#verdict") for text in [result.error or "", *result.warnings])


def test_user_text_is_escaped_and_sections_are_ordered(open_report):
    text = "</script><b>é & {{ 1 }}"
    page = open_report(make_result(warnings=[text], provenance={"decoder": text}), name=text, patient=text)
    assert page.inner_text("h1") == text
    assert page.inner_text("body").count(text) == 4
    assert page.locator("b").count() == 0
    tops = [page.locator(part).bounding_box()["y"] for part in ("#verdict", "#viewer", "#regions", "#provenance")]
    assert tops == sorted(tops)


def test_card_links_to_its_region_and_scale_bars_are_accurate(open_report):
    page = open_report(make_patterned_result())
    assert page.locator(".card strong").all_inner_texts() == ["Region 1", "Region 4", "Region 2", "Region 3"]
    crop = page.locator(".crop").first
    pixels = np.array(Image.open(BytesIO(crop.screenshot())).convert("RGB")).astype(int)
    navy = np.abs(pixels[len(pixels) // 2] - NAVY).max(axis=1) < 40
    assert navy.sum() == pytest.approx(300 * measure_bar_pixels_per_um(crop.locator(".scale")), rel=0.05)

    crop.click()
    pixels = capture_canvas(page)
    assert page.inner_text("#selected").startswith("Region 1 · flagged as DCIS")
    line = np.flatnonzero(np.abs(pixels[len(pixels) // 2] - get_class_color("DCIS")).max(axis=1) < 20)
    assert np.ptp(line) == pytest.approx(300 * measure_bar_pixels_per_um(page.locator("#scale")), rel=0.02)
    assert line.mean() == pytest.approx(pixels.shape[1] / 2, abs=3)

    page.click("#next")
    assert page.inner_text("#selected").startswith("Region 4 · flagged as invasive")


def test_pan_zoom_and_layers(open_report):
    page = open_report(make_patterned_result())
    assert "0.160" in page.inner_text(".measures")
    box = page.locator("canvas").bounding_box()
    per_um, x, y = box["height"] / 1500, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    corner = np.s_[10:100, int(box["width"] / 2 + 700 * per_um)]
    assert capture_canvas(page)[corner].min() < 60
    page.uncheck("#show-excluded")
    assert capture_canvas(page)[corner].min() > 150

    page.mouse.move(x - 650 * per_um, y - 400 * per_um)
    page.mouse.down()
    page.mouse.move(x, y)
    page.mouse.up()
    page.mouse.wheel(0, -100)
    assert get_center_pixel(capture_canvas(page)) == pytest.approx(NAVY, abs=10)
    assert measure_bar_pixels_per_um(page.locator("#scale")) > 1.2 * per_um
    page.mouse.click(x, y)
    assert page.inner_text("#selected").startswith("Region 1")

    page.check("#show-tissue")
    assert get_center_pixel(capture_canvas(page)).argmax() == 1
    page.uncheck("#show-tissue")
    page.click("#fit")
    assert get_center_pixel(capture_canvas(page)) == pytest.approx(PINK, abs=10)


def test_keys_skip_hidden_regions_without_focus_or_history_entries(open_report):
    page = open_report(make_result())
    history_length = page.evaluate("history.length")
    page.uncheck("#show-unflagged")
    visited = []
    for key in "nnnnp":
        page.keyboard.press(key)
        visited.append(page.inner_text("#selected").split()[1])
    assert visited == ["1", "4", "2", "1", "2"]
    for card in page.locator(".card").all()[:2]:
        card.click()
    assert (page.evaluate("history.length"), page.url.split("#")[1]) == (history_length, "region-4")


@pytest.mark.parametrize("size", [(3000, 3000), (8000, 1500), (1500, 6000)])
def test_printed_slide_keeps_its_shape_and_scale(open_report, tmp_path, size):
    shape = size[1] // 8, size[0] // 8
    images = ResultImages(np.full(shape, DisplayClass.OTHER, np.uint8), np.full((*shape, 3), PINK, np.uint8))
    images.overview[50:175, 50:175] = NAVY  # 500 µm square
    images.tissue[-8:, -8:] = DisplayClass.EXCLUDED
    page = open_report(make_result([], slide=replace(SLIDE, width=size[0], height=size[1]), pictures=images))
    page.click("#zoom-in")
    pixels, text = print_page(page)
    rows, columns = np.nonzero(np.abs(pixels - NAVY).max(axis=2) < 12)
    side = np.ptp(rows) + 1
    assert np.abs(pixels[rows.min() + side // 4 : rows.min() + side // 2, int(columns.mean())] - NAVY).max() < 12
    assert np.ptp(columns) + 1 == pytest.approx(side, abs=2)
    # The bar is the longest run of pure black on the page.
    runs = np.flatnonzero(np.diff(np.pad(pixels.max(axis=2) < 10, ((0, 0), (1, 1))).ravel())).reshape(-1, 2)
    length, unit = re.search(r"^(\d+) (µm|mm)\s*$", text, re.MULTILINE).groups()
    length_um = float(length) * {"µm": 1, "mm": 1000}[unit]
    assert np.ptp(runs, axis=1).max() == pytest.approx(length_um * side / 500, abs=3)  # Edges snap to CSS pixels.


def test_unusual_regions_and_damaged_tissue_are_shown(open_report):
    regions = [make_region(0, 0, score=0.3), replace(make_region(900, 900, score=0.2), unusual=True)]
    page = open_report(make_result(regions, excluded_mm2={"cautery": 0.2, "fold": 0.1}))
    assert all(text in page.inner_text(".measures") for text in ("Unusual", "Cautery", "Folds"))
    page.keyboard.press("n")
    assert page.inner_text("#selected").startswith("Region 2 · not flagged · unusual")


def test_links_lead_to_the_next_slide_and_the_worklist(open_page, tmp_path):
    names = ["a/b é#.svs", "c%20.svs"]
    results = [make_result([make_region(0, 0, score=score)], pictures=None) for score in (0.9, 0.1)]
    directories = [
        write_sample(result, tmp_path / name, name=name) for name, result in zip(names, results, strict=True)
    ]
    write_worklist(tmp_path, map(read_summary_row, directories))
    page = open_page(directories[0] / "report.html")
    page.click("#next-slide")
    page.wait_for_url((directories[1] / "report.html").as_uri())
    page.click("#next-slide")
    page.wait_for_selector("#filters button")
    page = open_page(directories[0] / "report.html")
    page.click("#worklist-link")
    page.wait_for_url((tmp_path / "index.html").as_uri())


def test_result_in_a_region_of_interest_never_reads_as_a_negative_slide(open_page, tmp_path):
    result = make_result([make_region(100, 100)], roi=shapely.box(0, 0, 2000, 1000))
    directory = write_sample(result, tmp_path / "slide.svs")
    assert (load_result(directory).roi, read_summary_row(directory).roi_mm2) == (result.roi, 0.5)
    assert "region of interest only" in open_page(directory / "report.html").inner_text("#verdict h2")
    write_worklist(tmp_path, [read_summary_row(directory)])
    assert open_page(tmp_path / "index.html").locator("tbody .badge").all_inner_texts() == ["Part of slide"]
