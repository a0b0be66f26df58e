import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from gpudcis.annotations.annotation import get_class_color
from gpudcis.reviews import read_reviewed_slides
from tests.report.samples import make_region
from tests.server.harness import NAVY, TOKEN, build_slide_url

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


@pytest.fixture
def sign_in(browser, server):
    """Return a signed-in page. The test fails on a script error, a policy violation or a request to another host."""
    contexts, errors = [], []

    def sign_in(author="Ann", viewport=(1440, 900)):
        size = dict(zip(("width", "height"), viewport, strict=True))
        contexts.append(context := browser.new_context(base_url=server.url, viewport=size, reduced_motion="reduce"))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: server.url in request.url or errors.append(request.url))
        page.goto(f"/login#token={TOKEN}")
        page.fill("[name=name]", author)
        page.keyboard.press("Enter")
        page.wait_for_selector("#cases")
        return page

    yield sign_in
    for context in contexts:
        context.close()
    assert not errors


def open_viewer(page, name):
    page.goto(build_slide_url(name))
    page.wait_for_selector("#slide-measures")


def capture_center_row(page):
    pixels = np.array(Image.open(BytesIO(page.locator(".stage").screenshot())).convert("RGB")).astype(int)
    return pixels[len(pixels) // 2]


def measure_pixels_per_um(page):
    length, unit = page.inner_text("#scale-bar").split()
    width = page.locator("#scale-bar").evaluate("bar => parseFloat(getComputedStyle(bar, '::after').width)")
    return width / (float(length) * {"µm": 1, "mm": 1000}[unit])


def get_stage_center(page):
    box = page.locator(".stage").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_two_slides_are_reviewed_by_keyboard_alone(server, sign_in):
    text = "<b>&é {{ 1 }}</script>"
    server.add_result("a.tif", identity={"case": text})
    server.add_result("b.tif", [make_region(0, 0, score=0.6)], identity={"case": text})
    page = sign_in(text)
    assert text in page.inner_text("tr.case")
    page.keyboard.type("j\n")
    page.wait_for_selector("#slide-measures")
    page.keyboard.type("n")
    expect(page.locator("#position")).to_have_text("1 of 3")
    page.keyboard.type("143")
    expect(page.locator("#region-list .badge")).to_have_text(["DCIS", "Artefact", "Benign"])
    page.keyboard.type("u")
    expect(page.locator("#region-list .badge")).to_have_count(2)
    page.keyboard.type(f"2c{text}\n")
    expect(page.locator("#comments li")).to_contain_text(text)
    expect(page.locator("#case-measures [data-measure=dcis_mm2] td")).to_have_text(["0.110", "0.100"])
    page.keyboard.type("s")
    expect(page.locator("#review-status")).to_have_text("Signed off")
    assert page.locator("b b, script + b").count() == 0

    page.keyboard.type("]")
    expect(page.locator("#position")).to_have_text("1 region")
    page.keyboard.type("s")
    expect(page.locator("#toast")).to_contain_text("Undecided flags: 1")
    page.keyboard.type("w")
    expect(page.locator(".review .status")).to_have_text(["Signed off", "Unreviewed"])
    page.check("[name=unreviewed]")
    expect(page.locator(".name a")).to_have_text(["b.tif"])
    (slide,) = read_reviewed_slides(server.output_directory)
    labels = [(decision.label, decision.outline.bounds[0], decision.author) for decision in slide.decisions]
    assert labels == [("dcis", 400, text), ("artefact", 400, text), ("invasive", 2800, text)]


def test_scale_bar_ruler_outlines_and_drawing_agree_with_the_pixels(server, sign_in):
    server.add_result("a.tif", has_slide=True)
    page = sign_in()
    open_viewer(page, "a.tif")
    page.keyboard.type("n-+")
    expect(page.locator("#evidence")).to_have_attribute("aria-busy", "false")
    page.wait_for_load_state("networkidle")
    scale, row = measure_pixels_per_um(page), capture_center_row(page)
    navy = np.flatnonzero(np.abs(row - NAVY).max(axis=1) < 30)
    assert (np.ptp(navy), navy.mean()) == pytest.approx((300 * scale - 9, len(row) / 2), abs=4)  # less the outline

    x, y = get_stage_center(page)
    page.keyboard.type("r")
    expect(page.locator(".stage")).to_have_class(re.compile("has-tool"))
    page.mouse.move(x - 150 * scale, y)
    page.mouse.down()
    page.mouse.move(x + 150 * scale, y, steps=3)
    page.mouse.up()
    assert float(page.inner_text("#toast").split()[1]) == pytest.approx(300, abs=1)

    page.keyboard.type("d")
    expect(page.locator("#region-summary")).to_contain_text("Outline the lesion")
    for dx, dy in ((-50, -50), (50, -50), (50, 50), (-50, 50)):
        page.mouse.click(x + dx * scale, y + dy * scale)
    page.keyboard.type("2")
    expect(page.locator("#region-summary")).to_contain_text("Drawn lesion")
    (decision,) = read_reviewed_slides(server.output_directory)[0].decisions
    assert decision.outline.bounds == pytest.approx((600, 600, 800, 800), abs=2)
    line = np.flatnonzero(np.abs(capture_center_row(page) - get_class_color("Invasive")).max(axis=1) < 10)
    assert np.ptp(line) == pytest.approx(100 * scale, abs=4)


def test_layers_and_missing_slide_on_a_tablet(server, sign_in):
    server.add_result("a.tif")
    page = sign_in(viewport=(820, 1180))
    open_viewer(page, "a.tif")
    expect(page.locator("#slide-missing")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 820
    page.click("[data-action=nextRegion]")
    expect(page.locator("#evidence")).to_contain_text("Not measured")

    def wait_for_center_color(predicate):
        assert any(predicate(capture_center_row(page)[410]) for _ in range(100))

    wait_for_center_color(lambda color: np.abs(color - NAVY).max() < 10)
    page.click("[data-action=toggleHeatMap]")
    wait_for_center_color(lambda color: min(color[:2]) > 150 > color[2])  # yellow, for a score of 0.9
    page.keyboard.type("ht")
    wait_for_center_color(lambda color: color[0] < 30 and color[1] > 100)  # green, for epithelium


def test_open_pages_show_new_results_other_reviewers_and_failed_writes(server, sign_in):
    server.add_result("a.tif")
    first, second = sign_in("Ann"), sign_in("Bo")
    open_viewer(first, "a.tif")
    first.keyboard.type("n1p")
    server.add_result("b.tif")
    expect(second.locator(".name a")).to_have_count(2)
    open_viewer(second, "a.tif")
    second.keyboard.type("n3")
    expect(first.locator("#decision")).to_contain_text(re.compile(r"Benign, by Bo.*Ann chose DCIS"))
    server.add_result("a.tif", threshold=0.1)
    first.keyboard.type("1")
    expect(first.locator("#connection")).to_contain_text("Not saved: the result or its slide file has changed")
