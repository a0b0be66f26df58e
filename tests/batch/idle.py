"""Measures a watcher over many finished slides: its restart, its idle load, and the latency for a new slide.

python -m tests.batch.idle [--slides 10000] [--per-directory 100]
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.run_config import create_run_config
from gpudcis.batch.state.metadata import read_metadata, write_metadata
from gpudcis.config import Settings
from gpudcis.diagnostics.synthetic import draw_slide
from tests.batch.harness import BatchHarness

IDLE_S = 60


def create_finished_slides(harness, slide_count, per_directory):
    """One slide is analysed; the others are links to it, with links to its result."""
    draw_slide(original := harness.inbox / "original.tif", size_mm=0.35)
    assert harness.run_command("run").returncode == 0
    config = create_run_config(Settings())
    metadata = read_metadata(harness.output_directory / original.name)
    names = [f"case{index // per_directory}/{index}.tif" for index in range(slide_count)]
    for name in names:
        (harness.inbox / name).parent.mkdir(exist_ok=True)
        os.link(original, harness.inbox / name)
    for name in names:
        slide = SlideInput(name, (harness.inbox / name,), compute_fingerprint([harness.inbox / name]))
        (harness.output_directory / name).mkdir(parents=True)
        for file in metadata.file_sizes:
            os.link(harness.output_directory / original.name / file, harness.output_directory / name / file)
        keys = {"fingerprint": slide.fingerprint, "report_key": config.compute_report_key(slide)}
        write_metadata(harness.output_directory / name, metadata.model_copy(update=keys))
    assert f"Skipped {slide_count}," in harness.run_command("run").stdout
    return original


def get_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children()))


def measure_watcher(harness, original):
    shutil.copy(original, harness.inbox / "waiting.tif")
    (harness.directory / "settings.yaml").write_text("")
    start, watcher = time.monotonic(), psutil.Process(harness.start_command("watch").pid)
    harness.wait_until(lambda: harness.read_events("started"))
    print(f"Restart, to the start of a slide that was waiting: {time.monotonic() - start:.1f} s.")
    print(f"Processor time until then: {get_cpu_seconds(watcher):.1f} s.")
    harness.wait_until(lambda: harness.read_events("finished"))
    time.sleep(10)
    before = get_cpu_seconds(watcher)
    time.sleep(IDLE_S)
    print(
        f"Idle: {(get_cpu_seconds(watcher) - before) / IDLE_S:.1%} of a core, {watcher.memory_info().rss / 1e6:.0f} MB."
    )
    shutil.copy(original, harness.inbox / "case0/new.tif")
    start = time.monotonic()
    harness.wait_until(lambda: len(harness.read_events("started")) == 2)
    print(f"A new slide was started after {time.monotonic() - start:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=10_000)
    parser.add_argument("--per-directory", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        harness = BatchHarness(Path(directory), use_fake_detector=False)
        try:
            measure_watcher(harness, create_finished_slides(harness, options.slides, options.per_directory))
        finally:
            harness.close()


if __name__ == "__main__":
    main()
