"""Soak test: slides arrive through faulty copies while processes are killed; every result must equal a clean run's.

python -m tests.batch.soak [--slides 500] [--kills 20]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from gpudcis.diagnostics.synthetic import draw_slide
from tests.batch.harness import BatchHarness

COPY_MODES = ["plain"] * 5 + ["truncated", "stalled", "preallocated", "renamed", "replaced"]
STALL_S = 4
MAX_BACKLOG = 8
"""The most slides without a result, so that kills and stalls happen while the watcher is busy."""
KILL_PHASE_FRACTION = 0.6
"""No process is killed after this fraction of the slides, so that memory is sampled from the same processes."""
MAX_MEMORY_GROWTH_MB = 30


def read_comparable_result(directory):
    """Return the parts of a result that must be equal between runs."""
    record = json.loads((directory / "result.json").read_text())
    values = {key: value for key, value in record.items() if key not in ("name", "path", "timings_s")}
    files = {file.name: file.read_bytes() for file in directory.iterdir()}
    return values, sorted(files), [files[name] for name in ("regions.geojson", "regions.csv", "tissue.png")]


def read_file_state(path):
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode


class Soak:
    def __init__(self, directory, seed=0):
        self.harness, self.random = BatchHarness(directory, use_fake_detector=False), random.Random(seed)
        self.harness.write_settings(workers=2, attempts=5, poll_s=0.2, settle_s=0.4, stall_s=STALL_S)
        self.originals, self.reference_results = [], []
        self.expected = {}
        """The index of each slide's original, or None for a truncated slide."""
        self.version_counts, self.file_states, self.memory, self.kill_counts = Counter(), {}, [], Counter()

    def run(self, slide_count, kill_count):
        self.create_originals(min(8, slide_count // 5))
        kill_indexes = self.random.sample(range(1, int(slide_count * KILL_PHASE_FRACTION)), kill_count)
        try:
            self.watcher = self.harness.start_command("watch")
            for index in range(slide_count):
                self.wait_until(lambda index=index: index - len(self.harness.read_summary()) < MAX_BACKLOG)
                self.copy_slide(f"day{index // 50}/slide {index}.tif", COPY_MODES[index % len(COPY_MODES)])
                if index in kill_indexes:
                    self.wait_until(self.get_ready_workers)
                    self.kill_process()
                elif index > slide_count * (KILL_PHASE_FRACTION + 0.1):
                    self.sample_memory()
            self.wait_until(lambda: not self.find_mismatch())
            self.watcher.terminate()
            assert self.watcher.wait(60) == 0
        finally:
            self.harness.close()
        self.check_results()

    def create_originals(self, count):
        directory, output_directory = self.harness.directory / "originals", self.harness.directory / "clean"
        directory.mkdir()
        for seed in range(count):
            draw_slide(directory / f"{seed}.tif", size_mm=0.7, seed=seed)
        subprocess.run(
            [sys.executable, "-m", "gpudcis", "run", directory, "-o", output_directory], check=True, capture_output=True
        )
        self.originals = [(directory / f"{seed}.tif").read_bytes() for seed in range(count)]
        self.reference_results = [read_comparable_result(output_directory / f"{seed}.tif") for seed in range(count)]
        assert any(record["region_count"] for record, _, _ in self.reference_results)

    def copy_slide(self, name, mode):
        path, original = self.harness.inbox / name, self.random.randrange(len(self.originals))
        path.parent.mkdir(exist_ok=True)
        content = self.originals[original]
        prefix = content[: self.random.randrange(len(content) // 10, len(content) // 2)]

        def write_file(content):
            with path.open("r+b" if path.exists() else "wb") as file:
                file.write(content)
                file.truncate()
            os.utime(path, (1e9, 1e9))
            self.file_states[path] = read_file_state(path)

        self.expected[name], self.version_counts[name] = None if mode == "truncated" else original, 1
        if mode == "renamed":
            path.with_name(f".{path.name}.part").write_bytes(content)
            path.with_name(f".{path.name}.part").rename(path)
            self.file_states[path] = read_file_state(path)
        elif mode == "replaced":
            self.version_counts[name] = 2
            write_file(self.originals[original - 1])
        else:
            write_file({"plain": content, "preallocated": prefix.ljust(len(content), b"\0")}.get(mode, prefix))
        if mode in ("stalled", "preallocated", "replaced"):
            time.sleep(self.random.uniform(0.5, 1.2))
            write_file(content)

    def get_ready_workers(self):
        with suppress(OSError):
            heartbeat = json.loads((self.harness.output_directory / ".gpudcis/activity.json").read_text())
            return (
                heartbeat["pid"] == self.watcher.pid
                and heartbeat["device"]
                and psutil.Process(heartbeat["pid"]).children()
            )
        return None

    def kill_process(self):
        time.sleep(self.random.uniform(0, 0.8))
        workers = psutil.Process(self.watcher.pid).children()
        if self.kill_counts.total() % 2 == 0 and workers:
            self.random.choice(workers).kill()
            self.kill_counts["workers"] += 1
        else:
            self.watcher.kill()
            self.watcher.wait()
            self.watcher = self.harness.start_command("watch")
            self.kill_counts["watcher"] += 1
        for record in self.harness.output_directory.glob("day*/*/result.json"):
            assert (record.parent / "report.html").exists(), f"{record.parent} is incomplete"

    def sample_memory(self):
        watcher = psutil.Process(self.watcher.pid)
        workers = [worker.memory_info().rss for worker in watcher.children()]
        self.memory.append((watcher.memory_info().rss / 1e6, max(workers, default=0) / 1e6))

    def wait_until(self, condition):
        def is_met():
            assert self.watcher.poll() is None, (self.harness.directory / "log").read_text()[-2000:]
            return condition()

        self.harness.wait_until(is_met, interval_s=0.2)

    def find_mismatch(self):
        statuses = self.harness.read_statuses()
        for name, original in reversed(self.expected.items()):
            if statuses.get(name) != ("failed" if original is None else "ok"):
                return name
            with suppress(FileNotFoundError):
                if (
                    original is None
                    or read_comparable_result(self.harness.output_directory / name) == self.reference_results[original]
                ):
                    continue
            return name
        return None

    def check_results(self):
        assert not self.find_mismatch()
        summary = self.harness.read_summary()
        superseded = {name: row["superseded_by"] for name, row in summary.items() if row["superseded_by"]}
        assert summary.keys() - superseded.keys() == self.expected.keys()
        assert all(self.version_counts[name] == 2 for name in superseded.values())
        assert {
            str(path.parent.relative_to(self.harness.output_directory))
            for path in self.harness.output_directory.rglob("result.json")
        } == summary.keys()
        for name in (name for name, original in self.expected.items() if original is None):
            assert "truncated" in self.harness.read_result(name)["error"], self.harness.read_result(name)["error"]
        finished = Counter(event["slide"] for event in self.harness.read_events("finished"))
        assert not finished - self.version_counts, f"analysed too early or twice: {finished - self.version_counts}"
        assert {
            path: read_file_state(path) for path in self.harness.inbox.rglob("*") if path.is_file()
        } == self.file_states

    def get_memory_peaks(self):
        """For the watcher and for its largest worker: the peak MB in the first and in the last third of the samples."""
        third = len(self.memory) // 3
        return [(max(series[:third]), max(series[-third:])) for series in zip(*self.memory, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=500)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        soak = Soak(Path(directory))
        soak.run(options.slides, options.kills)
        print(f"Outcomes: {dict(Counter(soak.harness.read_statuses().values()))}. Kills: {dict(soak.kill_counts)}.")
        print(f"Retries: {len(soak.harness.read_events('retry'))}. Every good result equals the clean run's.")
        for name, (early, late) in zip(("watcher", "worker"), soak.get_memory_peaks(), strict=True):
            print(f"Memory of the {name}: {early:.0f} MB, then {late:.0f} MB.")
            assert late - early < MAX_MEMORY_GROWTH_MB


if __name__ == "__main__":
    main()
