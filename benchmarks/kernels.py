"""Kernel benchmarks: throughput against scikit-image or cuCIM, GPU operation counts, and register usage."""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpudcis.diagnostics.synthetic import MPP, draw_image, draw_slide
from gpudcis.errors import GpudcisError
from gpudcis.kernels import colour
from gpudcis.kernels import filter_bank as bank
from gpudcis.kernels import statistics as by_superpixel
from gpudcis.kernels.circles import RADII_PX
from gpudcis.kernels.cooccurrence import compute_cooccurrence
from gpudcis.kernels.device import Array, Device, select_device
from gpudcis.kernels.haralick import compute_haralick_features
from gpudcis.kernels.lbp import compute_lbp
from gpudcis.kernels.nuclei import measure_nuclei
from gpudcis.kernels.nucleus_finder import find_nuclei
from gpudcis.kernels.resample import compute_area_taps, resample_rgb
from gpudcis.kernels.slic import ITERATION_COUNT, segment_slic
from gpudcis.kernels.smoothing import blur_plane, halve_resolution
from gpudcis.kernels.stain_classes import BIN_BITS, classify_stain
from gpudcis.kernels.structures import compute_structure_planes
from gpudcis.pipeline.detector import Detector
from gpudcis.regions.texture import COOCCURRENCE_OFFSETS

SIDE_PX = {"cpu": 1024, "cuda": 4096}
STEP = 12
MIN_DURATION_S = 0.3
OPERATIONS = (
    "kernel launches",
    "array operations",
    "uploads",
    "synchronisations",
    "bytes uploaded",
    "bytes downloaded",
)


class KernelCase(NamedTuple):
    kernel: Callable[[], object]
    reference_name: str | None = None
    """The closest function of scikit-image and cuCIM, as `module.function`."""
    run_reference: Callable[[Any], object] | None = None
    """Calls that function on comparable input."""


def build_kernel_cases(device: Device, rgb: Array) -> dict[str, KernelCase]:
    xp, side = device.xp, len(rgb)
    table = xp.asarray(colour.build_density_table(np.full(3, 245)))
    gains = xp.full((1, 1, 3), 9000, np.int32)
    planes = colour.convert_to_hsd(device, rgb, table, gains)
    grey, nuclear, halved = planes[colour.DENSITY], planes[colour.NUCLEAR], halve_resolution(device, planes)
    zones, coarse_zones = (
        xp.zeros((side // downsample_factor,) * 2, np.int32) for downsample_factor in (1, bank.STRIDE)
    )
    fine = segment_slic(device, planes[:3], zones, STEP, 40)
    coarse = segment_slic(device, halve_resolution(device, planes[:3], 3), coarse_zones, 9, 80)
    fine_labels, coarse_labels = (xp.flatnonzero(superpixels.sizes).astype(np.int32) for superpixels in (fine, coarse))
    levels, classes = grey >> 4, xp.asarray(np.indices((256 >> BIN_BITS,) * 3, np.uint8)[2] // 11)
    taps = compute_area_taps(2, int(side / 1.94) - 6, 1.94)
    source = xp.ascontiguousarray(rgb[slice(*taps.span), slice(*taps.span)])
    steps = [(np.hypot(*offset), np.arctan2(*offset)) for offset in COOCCURRENCE_OFFSETS]
    waves = [
        (1 / bank.WAVELENGTH_PX, orientation * np.pi / bank.ORIENTATION_COUNT)
        for orientation in range(bank.ORIENTATION_COUNT)
    ]

    def count_pairs() -> Array:
        return compute_cooccurrence(device, levels, coarse.labels, len(coarse.sizes), 16, COOCCURRENCE_OFFSETS)

    def build_pyramid(plane: Array) -> list[Array]:
        return [halve_resolution(device, plane, scale).astype(np.float32) for scale in range(bank.GABOR_SCALE_COUNT)]

    counts = count_pairs()
    return {
        "resample": KernelCase(
            lambda: resample_rgb(device, source, taps, taps),
            "transform.resize",
            lambda function: function(source, (len(taps.first),) * 2),
        ),
        "colour": KernelCase(
            lambda: colour.convert_to_hsd(device, rgb, table, gains), "color.rgb2hed", lambda function: function(rgb)
        ),
        "halve": KernelCase(
            lambda: halve_resolution(device, grey), "transform.downscale_local_mean", lambda function: function(grey, 2)
        ),
        "blur": KernelCase(
            lambda: blur_plane(device, grey, 2), "filters.gaussian", lambda function: function(grey, 2, truncate=3)
        ),
        "structures": KernelCase(
            lambda: compute_structure_planes(device, nuclear, grey),
            "feature.multiscale_basic_features",
            lambda function: function(nuclear, sigma_min=1, sigma_max=4),
        ),
        "slic": KernelCase(
            lambda: segment_slic(device, planes[:3], zones, STEP, 40),
            "segmentation.slic",
            lambda function: function(
                rgb, len(fine.sizes), 0.2, ITERATION_COUNT, convert2lab=False, enforce_connectivity=False
            ),
        ),
        "statistics": KernelCase(
            lambda: by_superpixel.compute_statistics(device, fine, fine_labels, grey[None]),
            "measure.regionprops_table",
            lambda function: function(
                fine.labels + 1, grey, [f"intensity_{name}" for name in ("min", "max", "mean", "std")]
            ),
        ),
        "lbp": KernelCase(
            lambda: compute_lbp(device, grey[None], 1),
            "feature.local_binary_pattern",
            lambda function: function(grey, 8, 1, "uniform"),
        ),
        "cooccurrence": KernelCase(
            count_pairs,
            "feature.graycomatrix",
            lambda function: [function(levels, [distance], [angle], 16, True) for distance, angle in steps],
        ),
        "haralick": KernelCase(lambda: compute_haralick_features(device, counts, coarse_labels)),
        "filter_bank": KernelCase(
            lambda: bank.apply_filter_bank(device, grey, coarse_zones),
            "filters.gabor",
            lambda function: [function(level, *wave) for level in build_pyramid(grey) for wave in waves],
        ),
        "nucleus_finder": KernelCase(
            lambda: find_nuclei(device, nuclear, zones),
            "feature.blob_dog",
            lambda function: function(nuclear, RADII_PX[0] / 2**0.5, RADII_PX[-1] / 2**0.5, 2**0.5, 0.02),
        ),
        "nuclei": KernelCase(lambda: measure_nuclei(device, planes, halved, coarse_zones)),
        "stain_classes": KernelCase(
            lambda: classify_stain(device, planes, classes, bank.STRIDE),
            "filters.median",
            lambda function: function(grey >> 7, xp.ones((5, 5), bool)),
        ),
    }


def measure_seconds(device: Device, function: Callable[..., object], *arguments: object) -> float:
    """Return the median time, excluding a first call that may compile: CPU time on the CPU, wall time on a GPU."""
    clock = time.perf_counter if device.cuda else time.process_time
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < MIN_DURATION_S:
        start = clock()
        function(*arguments)
        device.synchronise()
        times.append(clock() - start)
    return statistics.median(times[1:])


def print_speed(arguments: argparse.Namespace) -> None:
    device = select_device(arguments.device)
    side, library = SIDE_PX[device.name], "cucim.skimage" if device.cuda else "skimage"
    rgb = device.xp.asarray(draw_image(size_mm=side * MPP / 1000)[0])
    print(f"Mpx/s on {side} × {side} px of drawn tissue; device {device.name}, compared with {library}.")
    print(f"{'kernel':16}{'gpudcis':>10}{'reference':>10}{'ratio':>8}")
    for name, (kernel, reference_name, run_reference) in build_kernel_cases(device, rgb).items():
        throughput = side**2 / 1e6 / measure_seconds(device, kernel)
        module, _, function_name = (reference_name or "feature.").partition(".")
        reference_function = getattr(importlib.import_module(f"{library}.{module}"), function_name, None)
        if run_reference and reference_function:
            reference_throughput = side**2 / 1e6 / measure_seconds(device, run_reference, reference_function)
            ratio = throughput / reference_throughput
            print(f"{name:16}{throughput:10.0f}{reference_throughput:10.1f}{ratio:8.1f}  {reference_name}", flush=True)
        else:
            print(f"{name:16}{throughput:10.0f}{'none':>10}", flush=True)


def print_operation_counts(arguments: argparse.Namespace) -> None:
    from tests.cuda.emulated import emulate_gpu
    from tests.cuda.streams import operation_counts

    blocks: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory, emulate_gpu():
        slide = arguments.slide or Path(directory, "synthetic.tif")
        if not arguments.slide:
            draw_slide(slide)
        detector = Detector(device="cuda", threads=2)
        detector.analyse(slide)  # This uploads the model and the constant tables, which later slides reuse.
        operation_counts.clear()
        result = detector.analyse(slide, progress=lambda stage, _: blocks.update([stage]))
    if result.status != "ok":
        sys.exit(result.error or f"{slide}: no tissue")
    print(f"{result.tissue_mm2:.1f} mm² of tissue and {len(result.regions)} regions, on the emulated GPU.")
    print(f"Blocks: {blocks['tissue']} of tissue, {blocks['regions']} of regions.")
    print(f"{'':20}" + "".join(f"{operation:>18}" for operation in OPERATIONS))
    callers = sorted({caller for caller, _ in operation_counts})
    for name, grouped_callers in (*((caller, [caller]) for caller in callers), ("all", callers)):
        totals = (sum(operation_counts[caller, operation] for caller in grouped_callers) for operation in OPERATIONS)
        print(f"{name:20}" + "".join(f"{total:18,}" for total in totals))


def print_registers(_: argparse.Namespace) -> None:
    from tests.cuda import nvrtc

    print(f"{'for sm_90':32}{'registers':>10}{'shared bytes':>14}{'spilled bytes':>15}")
    for file_stem in nvrtc.KERNEL_FILES:
        for name, resources in sorted(nvrtc.measure_resources(file_stem).items()):
            kernel = f"{file_stem}.{name}"
            print(f"{kernel:32}{resources.registers:10}{resources.shared_bytes:14}{resources.stack_bytes:15}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("speed", help="each kernel against scikit-image on the CPU, or cuCIM on a GPU")
    speed.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    speed.set_defaults(run_command=print_speed)
    work = commands.add_parser(
        "work", help="launches, synchronisations and bytes transferred for a slide, on the emulated GPU"
    )
    work.add_argument("slide", type=Path, nargs="?", help="default: the demo slide")
    work.set_defaults(run_command=print_operation_counts)
    commands.add_parser("registers", help="register and shared memory usage per kernel").set_defaults(
        run_command=print_registers
    )
    arguments = parser.parse_args(argv)
    arguments.run_command(arguments)


if __name__ == "__main__":
    try:
        main()
    except GpudcisError as error:
        sys.exit(str(error))
