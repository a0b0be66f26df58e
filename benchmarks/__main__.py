"""Times gpudcis from the call to the last result file, with the default model and outputs."""

import argparse
import json
import platform
import sys
from pathlib import Path

import platformdirs

from benchmarks.cases import CASES, DESIGNS, Benchmark, CaseSkippedError
from benchmarks.targets import Measurements, format_targets
from benchmarks.timing import CPU_COUNT, CaseFailedError, Figures
from benchmarks.tissue import find_source_images
from gpudcis.errors import GpudcisError
from gpudcis.kernels.device import Device, select_device

DETAIL_FORMATS = {
    "runs": "median of {}",
    "cpu_seconds": "{:.2f} CPU s",
    "serial_seconds": "{:.2f} s of it serial",
    "host_gib": "peak {:.2f} GiB",
    "gpu_gib": "peak {:.2f} GiB on the GPU",
    "slides_per_hour": "{:.0f} slides per hour",
    "tissue_mm2": "{:.1f} mm² of tissue",
    "epithelium_mm2": "{:.1f} of epithelium",
    "regions": "{} regions",
    "decoder": "decoded by {}",
    "codec_seconds": "codec alone {:.2f} s",
    "note": "{}",
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse `argv`, or the command line if it is None. Exits with status 2 on a usage error."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:16}{case.description}" for name, case in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_argument("--data", type=Path, help="real images: any of ducts/images, crops, excision, fields, biopsy")
    parser.add_argument("--baseline", type=Path, help="another checkout of gpudcis, for the case `baseline`")
    parser.add_argument("--peer-python", type=Path, help="the interpreter of an environment that has WSInfer")
    default_cache = platformdirs.user_cache_path("gpudcis") / "benchmark"
    parser.add_argument("--cache", type=Path, default=default_cache, help="for built slides (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the area of built slides, for a quick trial")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--build-only", action="store_true", help="build the named slides and print their paths")
    arguments = parser.parse_args(argv)
    valid_names = DESIGNS if arguments.build_only else CASES
    if unknown_names := [name for name in arguments.cases if name not in valid_names]:
        parser.error(f"unknown name {unknown_names[0]!r}: choose from {', '.join(valid_names)}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data {arguments.data} is not a directory")
    arguments.cases = arguments.cases or list(valid_names)
    return arguments


def describe_machine(device: Device) -> str:
    """Return the GPU model, if `device` is a GPU, and the CPU count and model."""
    models = [line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    machine = f"{CPU_COUNT} cores of {models[0].strip() if models else platform.machine()}"
    return f"{device.xp.cuda.runtime.getDeviceProperties(0)['name'].decode()}, {machine}" if device.cuda else machine


def print_figures(name: str, figures: Figures) -> None:
    """Print the time of case `name`, its details, and the time of each stage."""
    print(f"\n{name:16}{figures['seconds']:9.3f} s   {CASES[name].description}")
    details = [template.format(figures[key]) for key, template in DETAIL_FORMATS.items() if key in figures]
    if "cpu_seconds" in figures:
        details.append(f"{figures['cpu_seconds'] / figures['seconds']:.1f} cores busy")
    print("  " + ", ".join(details))
    for stage, seconds in figures.get("stages", {}).items():
        print(f"  {stage:14}{seconds:9.3f} s")
    sys.stdout.flush()


def main(argv: list[str] | None = None) -> int:
    """Run the selected cases. Return 1 if any failed, otherwise 0; a missed target is not a failure."""
    arguments = parse_arguments(argv)
    device = select_device(arguments.device)
    arguments.cache.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(
        device.name, arguments.cache, arguments.data, arguments.baseline, arguments.peer_python, arguments.scale
    )
    if arguments.build_only:
        for name in arguments.cases:
            print(benchmark.get_slide(name), flush=True)
        return 0
    machine, image_count = describe_machine(device), len(find_source_images(arguments.data))
    tissue = f"{image_count} real images" if image_count else "synthetic tissue"
    print(f"Device {device.name}: {machine}. Slides are built from {tissue}, at scale {arguments.scale:g}.")
    measurements: Measurements = {}
    has_failed = False
    for name in arguments.cases:
        try:
            measurements[name] = CASES[name].run(benchmark)
        except CaseSkippedError as reason:
            print(f"\n{name:16}skipped: {reason}")
        except CaseFailedError as error:
            has_failed = True
            print(f"\n{name:16}FAILED: {error}")
        else:
            print_figures(name, measurements[name])
        if arguments.json:
            setup = {"device": device.name, "machine": machine, "tissue": tissue, "scale": arguments.scale}
            arguments.json.write_text(json.dumps(setup | {"cases": measurements}, indent=2))
    if arguments.scale == 1:
        print("", *format_targets(measurements, device.name), sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GpudcisError as error:
        sys.exit(str(error))
