"""Timed subprocesses. Each `time_*` function returns JSON values that include the wall time, `seconds`."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tifffile

from gpudcis.utils.resources import read_resource_limits

type Figures = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parents[1]
CPU_COUNT = read_resource_limits().cpu_count
GPUDCIS_COMMAND = (sys.executable, "-m", "gpudcis")
_CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


class CaseFailedError(Exception):
    """A timed command did not complete its work, so it has no valid time."""


def time_warm_run(
    slide: Path, mpp: float | None, warm_up_slide: Path, device: str, cache: Path, checkout: Path = CHECKOUT
) -> Figures:
    """Time `slide` from the call to the last result file, with the gpudcis package in `checkout`."""
    script = Path(__file__).with_name("warm_run.py")
    search_path = os.pathsep.join(filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")]))
    command = (sys.executable, "-P", script, slide, str(mpp or 0), warm_up_slide, device, cache)
    process_figures, output = _run_command(*command, environment={"PYTHONPATH": search_path})
    figures = json.loads(output.splitlines()[-1])
    if Path(package := figures.pop("package")).parent != checkout.resolve():
        raise CaseFailedError(f"{checkout} has no gpudcis package: {package} was imported instead")
    return figures | {"host_gib": process_figures["host_gib"]}


def time_host_work(slide: Path, cache: Path) -> Figures:
    """Return the total and the serial CPU seconds of `host_run`."""
    _, output = _run_command(sys.executable, "-m", "benchmarks.host_run", slide, cache)
    return json.loads(output.splitlines()[-1])


def time_help() -> Figures:
    """Return the median of five runs of `gpudcis --help`."""
    seconds = sorted(_run_command(*GPUDCIS_COMMAND, "--help")[0]["seconds"] for _ in range(5))
    return {"seconds": seconds[2], "runs": len(seconds)}


def time_cold_command(slide: Path, device: str, cache: Path) -> Figures:
    """Time the second of two `gpudcis run` commands; the first fills the kernel caches."""
    _time_run_command(slide, 1, device, cache)
    return _time_run_command(slide, 1, device, cache)


def time_first_command(slide: Path, device: str, cache: Path) -> Figures:
    """Time `gpudcis run` with empty kernel caches, as after installation."""
    with tempfile.TemporaryDirectory(dir=cache) as directory:
        return _time_run_command(slide, 1, device, cache, {name: f"{directory}/{name}" for name in _CACHE_VARIABLES})


def time_batch(slide: Path, slide_count: int, device: str, cache: Path) -> Figures:
    """Time `gpudcis run` on `slide_count` copies of the SVS file `slide`."""
    with tempfile.TemporaryDirectory(dir=cache) as input_directory:
        for index in range(slide_count):
            # Each copy gets different content, so that no result can be reused.
            with tifffile.TiffFile(shutil.copy(slide, f"{input_directory}/{index:02}.svs"), mode="r+") as file:
                description = file.pages.first.tags["ImageDescription"]
                description.overwrite(f"{description.value}|ImageID = {index}")
        os.sync()  # Otherwise the write-back competes with the timed command.
        figures = _time_run_command(Path(input_directory), slide_count, device, cache)
    return figures | {"slides_per_hour": 3600 * slide_count / figures["seconds"]}


def time_wsinfer(python: Path, slide: Path, device: str, cache: Path) -> Figures:
    """Time WSInfer on `slide`, in the environment of the interpreter `python`."""
    script = Path(__file__).with_name("wsinfer_peer.py")
    with tempfile.TemporaryDirectory(dir=cache) as directory:
        _run_command(python, script, slide, directory, device, str(CPU_COUNT))
        return json.loads(Path(directory, "figures.json").read_text())


def _time_run_command(
    input_path: Path, slide_count: int, device: str, cache: Path, environment: Mapping[str, str] | None = None
) -> Figures:
    with tempfile.TemporaryDirectory(dir=cache) as output_directory:
        arguments = ("run", input_path, "-o", output_directory, "--device", device)
        figures, _ = _run_command(*GPUDCIS_COMMAND, *arguments, environment=environment)
        with Path(output_directory, "summary.csv").open(encoding="utf-8-sig", newline="") as file:
            statuses = [row["status"] for row in csv.DictReader(file)]
    if statuses != ["ok"] * slide_count:
        raise CaseFailedError(f"expected {slide_count} slides with status ok, found {statuses}")
    return figures


def _run_command(*command: str | Path, environment: Mapping[str, str] | None = None) -> tuple[Figures, str]:
    """Return the resource usage and the standard output. `host_gib` is the peak of the largest process."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env={**os.environ, **(environment or {})})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise CaseFailedError(f"exit status {process.returncode}: {stderr.read()[-2000:]}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return {"seconds": seconds, "cpu_seconds": cpu_seconds, "host_gib": usage.ru_maxrss / 2**20}, stdout.read()
