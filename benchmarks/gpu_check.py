"""Checks and times the CUDA path on a real GPU, in one call of a few minutes."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cases import Benchmark
from benchmarks.gpu_host import pack_libraries

CHECKOUT = Path(__file__).parents[1]
GPUDCIS = (sys.executable, "-m", "gpudcis")
PYTEST = (sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider")
KERNEL_TESTS = ["tests/cuda", "--ignore", "tests/cuda/test_parity.py", "--ignore", "tests/cuda/test_benchmark.py", "-k"]
MAX_SCORE_DIFFERENCE = 0.05
MEMORY_SLIDE_COUNT, MAX_MEMORY_GROWTH = 20, 1.1
"""The peak GPU memory of the last quarter of the slides may be this multiple of that of the second quarter."""


class StepFailedError(Exception):
    """A check did not pass. The message is the evidence."""


def run_command(*command: object) -> str:
    """Return the output of `command`. Raises `StepFailedError` with that output if it exits with an error."""
    process = subprocess.run([*map(str, command)], cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.stdout.decode(errors="replace")
    if process.returncode:
        raise StepFailedError(f"{output}\nexit status {process.returncode}")
    return output


def run_sanitizer(tool: str) -> str:
    """Run the kernel tests under compute-sanitizer's `tool`. CuPy's memory pool is off, as it would hide overruns."""
    if not shutil.which("compute-sanitizer"):
        raise StepFailedError("compute-sanitizer is not on PATH: install the CUDA toolkit")
    script = "import cupy, pytest, sys; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
    pytest = sys.executable, "-c", script, *PYTEST[3:], *KERNEL_TESTS, "not cuml and not aperio"
    return run_command("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *pytest)


def compare_devices(arguments: argparse.Namespace) -> str:
    """Run the real slides on both devices with default settings, and compare the stored results."""
    from gpudcis.diagnostics.parity import compare_results
    from gpudcis.report import load_result

    slides = sorted(arguments.data.glob("[bce]*/*.tif")) if arguments.data else []
    lines, has_failed = [], False
    with tempfile.TemporaryDirectory() as directory:
        for device in ("cuda", "cpu"):
            inputs = slides or [create_benchmark(arguments).get_slide("biopsy")]
            run_command(*GPUDCIS, "run", *inputs, "-o", Path(directory, device), "--device", device)
        for path in sorted(Path(directory, "cpu").glob("*/result.json")):
            cpu, gpu = (load_result(Path(directory, device, path.parent.name)) for device in ("cpu", "cuda"))
            parity = compare_results(cpu, gpu)
            flags = [sorted(map(result.classify, result.regions)) for result in (cpu, gpu)]
            has_failed |= flags[0] != flags[1] or parity.score_error > MAX_SCORE_DIFFERENCE
            lines.append(f"{path.parent.name}: {len(gpu.regions)} regions, {gpu.provenance['decoder']}, {parity}")
    if has_failed or not lines:
        raise StepFailedError("\n".join(lines))
    return "\n".join(lines)


def check_memory(arguments: argparse.Namespace) -> str:
    """Run slides through one worker, and compare the GPU memory in use late in the batch with that early in it."""
    import cupy

    slide, peaks_mib = create_benchmark(arguments).get_slide("jpeg-svs"), [0] * (MEMORY_SLIDE_COUNT + 1)
    with tempfile.TemporaryDirectory() as name:
        inputs, output, config = Path(name, "in"), Path(name, "out"), Path(name, "config.yaml")
        inputs.mkdir()
        config.write_text(json.dumps({"batch": {"workers": 1}}))
        for index in range(MEMORY_SLIDE_COUNT):
            (inputs / f"{index}.svs").write_bytes(slide.read_bytes() + bytes(index))
        with ThreadPoolExecutor(1) as executor:
            command = *GPUDCIS, "run", inputs, "-o", output, "--device", "cuda", "--config", config
            batch = executor.submit(run_command, *command)
            while not batch.done():
                free, total = cupy.cuda.runtime.memGetInfo()
                finished_count = len(list(output.glob("[0-9]*/result.json")))
                peaks_mib[finished_count] = max(peaks_mib[finished_count], (total - free) >> 20)
                time.sleep(0.02)
            batch.result()
    quarter, report = MEMORY_SLIDE_COUNT // 4, f"peak MiB in use during each slide: {peaks_mib[:-1]}"
    if max(peaks_mib[3 * quarter :]) > MAX_MEMORY_GROWTH * max(peaks_mib[: 2 * quarter]):
        raise StepFailedError(report)
    return report


def run_benchmark(arguments: argparse.Namespace) -> str:
    """Time the cases in `arguments.cases`."""
    options = {"--data": arguments.data, "--peer-python": arguments.peer_python, "--cache": arguments.cache}
    flags = [item for pair in options.items() if pair[1] for item in pair]
    return run_command(sys.executable, "-m", "benchmarks", "--device", "cuda", *flags, *arguments.cases)


def run_profile(arguments: argparse.Namespace) -> str:
    """Profile the reference slide."""
    return run_command(
        sys.executable, "-m", "benchmarks.gpu_profile", create_benchmark(arguments).get_slide("reference")
    )


def create_benchmark(arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark that builds the slides."""
    return Benchmark("cuda", arguments.cache, arguments.data)


CONCURRENT_STEPS: dict[str, Callable[[argparse.Namespace], str]] = {
    "doctor": lambda _: run_command(*GPUDCIS, "doctor", "--device", "cuda"),
    "tests": lambda _: run_command(*PYTEST, "-n", 4, "-rs", "tests/cuda", "tests/slides/test_decoders.py"),
    "memcheck": lambda _: run_sanitizer("memcheck"),
    "racecheck": lambda _: run_sanitizer("racecheck"),
    "parity": compare_devices,
}
EXCLUSIVE_STEPS = {"memory": check_memory, "benchmark": run_benchmark, "profile": run_profile}
STEPS = CONCURRENT_STEPS | EXCLUSIVE_STEPS


def run_step(name: str, arguments: argparse.Namespace) -> bool:
    """Print the verdict and the end of the output of step `name`, keep its whole log, and return whether it passed."""
    start = time.perf_counter()
    try:
        output, has_passed = STEPS[name](arguments), True
    except StepFailedError as error:
        output, has_passed = str(error), False
    with (arguments.logs / "gpu-check.log").open("a") as log:
        log.write(f"== {name}\n{output}\n")
    tail = "\n".join(output.strip().splitlines()[-6 if name in CONCURRENT_STEPS else 0 :])
    print(f"== {name}: {'ok' if has_passed else 'FAILED'} in {time.perf_counter() - start:.0f} s\n{tail}", flush=True)
    return has_passed


def main() -> int:
    """Run the selected steps, each even if another fails. Return 1 if any failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--cases", nargs="+", default=["reference", "reference-0.23", "cold"], help="of the benchmark")
    parser.add_argument("--data", type=lambda name: Path(name).resolve(), help="real images, as for the benchmark")
    parser.add_argument("--peer-python", type=Path, help="the interpreter of an environment that has WSInfer")
    parser.add_argument("--cache", type=Path, default=CHECKOUT / "build" / "slides", help="for built slides")
    parser.add_argument("--logs", type=Path, default=CHECKOUT / "build", help="the directory for gpu-check.log")
    parser.add_argument("--pack", type=Path, metavar="FILE.tar.xz", help="only pack libraries for an offline GPU host")
    arguments = parser.parse_args()
    if arguments.pack:
        pack_libraries(arguments.pack)
        return 0
    for directory in (arguments.cache, arguments.logs):
        directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(CONCURRENT_STEPS)) as executor:
        names = [name for name in arguments.steps if name in CONCURRENT_STEPS]
        verdicts = list(executor.map(run_step, names, [arguments] * len(names)))
    verdicts += [run_step(name, arguments) for name in arguments.steps if name in EXCLUSIVE_STEPS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
