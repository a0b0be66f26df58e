"""Times the review application in headless Chromium: `python -m benchmarks.viewer OUT SLIDE_NAME`.

It starts `gpudcis serve OUT`, and stores no review. It needs the `dev` extra and `chromium` on PATH.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

from gpudcis.server.catalog import compute_slide_id

_STEP_COUNT = 20
_LIST_TILE_TIMES = """performance.getEntriesByType("resource").filter(({ name }) => name.includes("/tiles/slide/"))
  .map(({ requestStart, responseEnd }) => responseEnd - requestStart)"""
_RECORD_FRAMES = """{
  window.frameTimes = [];
  const record = (time) => { frameTimes.push(time); requestAnimationFrame(record); };
  requestAnimationFrame(record);
}"""


def measure_child_cpu_ms() -> float:
    """Return the CPU time so far of the server and the browser together."""
    return 1000 * sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def time_viewer(page: Page, slide_url: str) -> dict[str, float]:
    """Return the timings in ms of opening `slide_url`, stepping through its regions and panning over all of them."""
    start_cpu_ms = measure_child_cpu_ms()
    page.goto(slide_url)
    page.wait_for_function("() => performance.getEntriesByName('first-view').length")
    first_view_cpu_ms = measure_child_cpu_ms() - start_cpu_ms
    page.wait_for_selector("#slide-measures")
    outlines_ms = page.evaluate("performance.now()")
    first_view_ms = page.evaluate("performance.getEntriesByName('first-view')[0].startTime")
    page.evaluate("performance.setResourceTimingBufferSize(100000); performance.clearResourceTimings()")
    page.keyboard.press("a")
    for _ in range(_STEP_COUNT):
        page.keyboard.press("n")
        page.wait_for_timeout(1000)
    tile_ms = page.evaluate(_LIST_TILE_TIMES)
    page.keyboard.press("f")
    page.wait_for_timeout(1500)
    page.evaluate(_RECORD_FRAMES)
    start_cpu_ms = measure_child_cpu_ms()
    for key in ["ArrowLeft", "ArrowRight"] * 10:
        page.keyboard.press(key)
        page.wait_for_timeout(150)
    frame_ms = np.diff(page.evaluate("frameTimes"))
    return {
        "first_view_ms": first_view_ms,
        "first_view_cpu_ms": first_view_cpu_ms,
        "frame_cpu_ms": (measure_child_cpu_ms() - start_cpu_ms) / len(frame_ms),
        "outlines_ms": outlines_ms,
        "tile_count": len(tile_ms),
        **{f"tile_p{percentile}_ms": np.percentile(tile_ms, percentile) for percentile in (50, 95)},
        **{f"frame_p{percentile}_ms": np.percentile(frame_ms, percentile) for percentile in (50, 95)},
    }


def main() -> None:
    """Print the timings as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory")
    parser.add_argument("slide_name", help=f"as in the worklist; it needs at least {_STEP_COUNT} regions")
    options = parser.parse_args()
    command = [sys.executable, "-m", "gpudcis", "serve", options.output_directory, "--port", "0"]
    environment = os.environ | {"GPUDCIS_TOKEN": ""}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server,
        sync_playwright() as playwright,
    ):
        try:
            login_url = re.findall(r"http\S+", next(server.stdout or iter(())))[0]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(login_url)
            page.fill("[name=name]", "benchmark")
            page.keyboard.press("Enter")
            page.wait_for_selector("#cases")
            page.wait_for_timeout(2000)  # A person reads the worklist first.
            timings = time_viewer(page, f"{page.url}slides/{compute_slide_id(options.slide_name)}")
        finally:
            server.terminate()
    print(json.dumps({name: round(float(value)) for name, value in timings.items()}))


if __name__ == "__main__":
    main()
