"""Profiles one slide on a GPU: the time of each CUDA kernel, and the functions that hold the GIL.

Usage: python -m benchmarks.gpu_profile SLIDE
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpudcis.kernels.device import CudaDevice
from gpudcis.pipeline.detector import Detector
from gpudcis.report import write_result

SAMPLING_RATE_HZ, SAMPLED_RUNS, LISTED_COUNT = 400, 4, 30


def time_kernels(slide: Path) -> Counter[str]:
    """Return each kernel's total milliseconds on the GPU, with one stream so that no kernels overlap."""
    detector, launch, events = Detector(device="cuda", threads=1), CudaDevice.launch, []
    cuda = detector.device.xp.cuda

    def launch_between_events(device: CudaDevice, kernel: str, *arguments: object) -> None:
        events.append((kernel, cuda.Event(), cuda.Event()))
        events[-1][1].record()
        launch(device, kernel, *arguments)
        events[-1][2].record()

    CudaDevice.launch = launch_between_events
    try:
        detector.analyse(slide)
    finally:
        CudaDevice.launch = launch
    milliseconds = Counter()
    for kernel, start, stop in events:
        stop.synchronize()
        milliseconds[kernel] += cuda.get_elapsed_time(start, stop)
    return milliseconds


def sample_gil(detector: Detector, slide: Path) -> Counter[str]:
    """Return the milliseconds per slide for which the GIL is held, by the innermost function of the package."""
    with tempfile.TemporaryDirectory() as name:
        samples = Path(name, "samples.txt")
        options = f"record --gil --nonblocking --function --full-filenames --format raw --rate {SAMPLING_RATE_HZ}"
        command = ["py-spy", *options.split(), "--pid", str(os.getpid()), "--output", samples]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as profiler:
            time.sleep(1)
            for index in range(SAMPLED_RUNS):
                write_result(detector.analyse(slide), Path(name, str(index)), detector.settings.output, name=slide.name)
            profiler.send_signal(signal.SIGINT)
        milliseconds = Counter()
        for line in samples.read_text().splitlines():
            stack, count = line.rsplit(" ", 1)
            frames = [frame.split(" (")[0] for frame in stack.split(";") if "/gpudcis/" in frame]
            milliseconds[frames[-1] if frames else "other"] += int(count) * 1000 / SAMPLING_RATE_HZ / SAMPLED_RUNS
    return milliseconds


def print_milliseconds(title: str, milliseconds: Counter[str]) -> None:
    """Print the total and the largest entries."""
    entries = ", ".join(f"{name} {value:.0f}" for name, value in milliseconds.most_common(LISTED_COUNT))
    print(f"{title}: {milliseconds.total():.0f} ms. {entries}", flush=True)


if __name__ == "__main__":
    slide_path, warm_detector = Path(sys.argv[1]), Detector(device="cuda")
    for _ in range(2):
        warm_detector.analyse(slide_path)
    print_milliseconds("CUDA kernels", time_kernels(slide_path))
    if shutil.which("py-spy"):
        print_milliseconds("GIL held", sample_gil(warm_detector, slide_path))
