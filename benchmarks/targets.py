"""The performance targets: on two CPU cores, and on one H100 or H200 with 16 cores."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.timing import CPU_COUNT, Figures

type Measurements = dict[str, Figures]


class Target(NamedTuple):
    """A limit on a figure. `compute` raises KeyError if a case that it needs was not measured."""

    description: str
    compute: Callable[[Measurements], float]
    cpu_limit: float | None
    gpu_limit: float | None
    is_minimum: bool = False


def _get_figure(case: str, key: str, measurements: Measurements) -> float:
    return measurements[case][key]


def _compute_ratio(numerator: str, denominator: str, measurements: Measurements) -> float:
    return measurements[numerator]["seconds"] / measurements[denominator]["seconds"]


def _compute_format_ratio(case: str, measurements: Measurements) -> float:
    return (measurements[case]["seconds"] - measurements[case]["codec_seconds"]) / measurements["jpeg-svs"]["seconds"]


def _compute_first_command_delay(measurements: Measurements) -> float:
    return measurements["first"]["seconds"] - measurements["cold"]["seconds"]


def _compute_batch_utilisation(measurements: Measurements) -> float:
    return measurements["batch"]["cpu_seconds"] / measurements["batch"]["seconds"] / CPU_COUNT


TARGETS = (
    Target("reference, seconds", partial(_get_figure, "reference", "seconds"), 40, 1),
    Target("baseline / reference", partial(_compute_ratio, "baseline", "reference"), 2.5, None, is_minimum=True),
    Target("reference-0.23, seconds", partial(_get_figure, "reference-0.23", "seconds"), 50, 2),
    Target("batch, CPU utilisation", _compute_batch_utilisation, 0.9, None, is_minimum=True),
    Target("batch, slides per hour", partial(_get_figure, "batch", "slides_per_hour"), None, 5000, is_minimum=True),
    *(
        Target(f"{case} / reference", partial(_compute_ratio, case, "reference"), 30, 10, is_minimum=True)
        for case in ("peer", "peer-estimate")
    ),
    Target("host, CPU seconds", partial(_get_figure, "host", "seconds"), 8, 8),
    Target("host, serial CPU seconds", partial(_get_figure, "host", "serial_seconds"), 1.5, 1.5),
    Target("cold, seconds", partial(_get_figure, "cold", "seconds"), 6, 5),
    Target("first - cold, seconds", _compute_first_command_delay, 15, 15),
    Target("large / reference", partial(_compute_ratio, "large", "reference"), 11, 11),
    Target("large, host GiB", partial(_get_figure, "large", "host_gib"), 4, 8),
    Target("large, GPU GiB", partial(_get_figure, "large", "gpu_gib"), None, 8),
    *(
        Target(f"({case} - its codec) / jpeg-svs", partial(_compute_format_ratio, case), 2, None)
        for case in ("j2k-svs", "dicom", "mirax")
    ),
)


def format_targets(measurements: Measurements, device: str) -> Iterator[str]:
    """Yield one line for each target of `device` whose cases are in `measurements`."""
    for target in TARGETS:
        limit = target.gpu_limit if device == "cuda" else target.cpu_limit
        try:
            value = target.compute(measurements)
        except KeyError:
            continue
        if limit is not None:
            bound, is_met = ("at least", value >= limit) if target.is_minimum else ("at most", value <= limit)
            yield f"{target.description:36}{value:9.2f}   {bound} {limit:g}: {'met' if is_met else 'MISSED'}"
