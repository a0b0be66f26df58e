"""The benchmark's slides, cases and targets."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import timing
from benchmarks.formats import FORMATS
from benchmarks.slides import SlideDesign, get_cached_slide, measure_codec_seconds
from benchmarks.timing import Figures
from benchmarks.tissue import find_source_images

DESIGNS = {
    "warm-up": SlideDesign(3),
    "biopsy": SlideDesign(15),
    "reference": SlideDesign(200),
    "reference-0.23": SlideDesign(200, patch_px=4096),
    "sheet": SlideDesign(200, sheet_fraction=0.7),
    "large": SlideDesign(2000),
    **{name: SlideDesign(50, format_name=name, max_patch_count=16) for name in FORMATS},
}
BATCH_SIZE = 40


class CaseSkippedError(Exception):
    """The case needs an option that was not given."""


@dataclass(frozen=True)
class Benchmark:
    """The options of one run, and the measurements that the cases are made of."""

    device: str
    cache: Path
    data_directory: Path | None = None
    baseline_checkout: Path | None = None
    wsinfer_python: Path | None = None
    scale: float = 1
    """Multiplies the tissue area of every built slide."""

    def get_slide(self, name: str) -> Path:
        """Return the path of the slide DESIGNS[name], building it if necessary."""
        source_images = find_source_images(self.data_directory)
        return _run_in_subprocess(get_cached_slide, name, self._scale_design(name), source_images, self.cache)

    def time_slide(self, name: str, checkout: Path = timing.CHECKOUT) -> Figures:
        """Time the built slide `name` in a warm process."""
        slide, warm_up_slide = self.get_slide(name), self.get_slide("warm-up")
        return timing.time_warm_run(slide, None, warm_up_slide, self.device, self.cache, checkout)

    def time_real_slide(self, pattern: str, mpp: float | None = None) -> Figures:
        """Time the first file that matches `pattern` in the data directory, in a warm process."""
        slide = min(self.data_directory.glob(pattern), default=None) if self.data_directory else None
        if slide is None:
            raise CaseSkippedError(f"needs --data with {pattern}")
        return timing.time_warm_run(slide, mpp, self.get_slide("warm-up"), self.device, self.cache)

    def time_baseline(self) -> Figures:
        """Time the reference slide with the other checkout."""
        if self.baseline_checkout is None:
            raise CaseSkippedError("needs --baseline")
        return self.time_slide("reference", self.baseline_checkout)

    def time_format(self, name: str) -> Figures:
        """Time the slide in FORMATS[name], and its codec alone, divided among all cores."""
        source_images = find_source_images(self.data_directory)
        codec_seconds = _run_in_subprocess(measure_codec_seconds, self._scale_design(name), source_images)
        return self.time_slide(name) | {"codec_seconds": codec_seconds / timing.CPU_COUNT}

    def time_command(self, time_function: Callable[[Path, str, Path], Figures]) -> Figures:
        """Time `gpudcis run` on the biopsy with `time_function`."""
        return time_function(self.get_slide("biopsy"), self.device, self.cache)

    def time_host_work(self) -> Figures:
        """Time the reference slide with the outputs of the GPU's part replayed."""
        return timing.time_host_work(self.get_slide("reference"), self.cache)

    def time_batch(self) -> Figures:
        """Time `gpudcis run` on BATCH_SIZE reference slides."""
        return timing.time_batch(self.get_slide("reference"), BATCH_SIZE, self.device, self.cache)

    def time_wsinfer(self, name: str) -> Figures:
        """Time WSInfer on the built slide `name`."""
        if self.wsinfer_python is None:
            raise CaseSkippedError("needs --peer-python")
        return timing.time_wsinfer(self.wsinfer_python, self.get_slide(name), self.device, self.cache)

    def estimate_wsinfer(self) -> Figures:
        """Scale WSInfer's inference time from the biopsy to the reference slide. Patching takes constant time."""
        figures = self.time_wsinfer("biopsy")
        area_ratio = DESIGNS["reference"].tissue_mm2 / DESIGNS["biopsy"].tissue_mm2
        seconds = figures["stages"]["patching"] + area_ratio * figures["stages"]["inference"]
        note = f"an estimate: the biopsy took {figures['seconds']:.1f} s, and its inference is scaled {area_ratio:.1f}×"
        return figures | {"seconds": seconds, "note": note}

    def _scale_design(self, name: str) -> SlideDesign:
        return DESIGNS[name]._replace(tissue_mm2=self.scale * DESIGNS[name].tissue_mm2)


def _run_in_subprocess[Value](function: Callable[..., Value], *arguments: object) -> Value:
    """A timed child inherits the peak memory of this process, so memory-intensive work runs in another."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


class Case(NamedTuple):
    """One timed workload."""

    description: str
    run: Callable[[Benchmark], Figures]


def _create_slide_case(name: str, description: str) -> Case:
    return Case(description, partial(Benchmark.time_slide, name=name))


CASES = {
    "help": Case("gpudcis --help", lambda _: timing.time_help()),
    "field": Case("a real field", partial(Benchmark.time_real_slide, pattern="fields/images/*.jpg", mpp=0.5)),
    "crop": Case("a real 5000 px crop", partial(Benchmark.time_real_slide, pattern="crops/*.tif")),
    "real-biopsy": Case("the real biopsy", partial(Benchmark.time_real_slide, pattern="biopsy/*.tif")),
    "biopsy": _create_slide_case("biopsy", "15 mm² at 0.46 µm/px"),
    "cold": Case(
        "gpudcis run on 15 mm², kernels cached", partial(Benchmark.time_command, time_function=timing.time_cold_command)
    ),
    "first": Case(
        "the same with empty kernel caches", partial(Benchmark.time_command, time_function=timing.time_first_command)
    ),
    "reference": _create_slide_case("reference", "200 mm² at 0.46 µm/px"),
    "host": Case("CPU time of its part that stays on the host with a GPU", Benchmark.time_host_work),
    "baseline": Case("the same with the checkout in --baseline", Benchmark.time_baseline),
    "reference-0.23": _create_slide_case("reference-0.23", "200 mm² at 0.23 µm/px"),
    "sheet": _create_slide_case("sheet", "200 mm², 70% of it one sheet of epithelium"),
    "large": _create_slide_case("large", "2,000 mm² at 0.46 µm/px"),
    **{name: Case(f"50 mm² as {name}", partial(Benchmark.time_format, name=name)) for name in FORMATS},
    "batch": Case(f"gpudcis run on {BATCH_SIZE} reference slides", Benchmark.time_batch),
    "peer": Case("WSInfer on the reference slide", partial(Benchmark.time_wsinfer, name="reference")),
    "peer-estimate": Case("the same, scaled from 15 mm²", Benchmark.estimate_wsinfer),
}
