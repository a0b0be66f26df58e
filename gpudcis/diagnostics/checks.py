"""Checks of the installed libraries, GPU, decoders and model, run on a small synthetic slide."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gpudcis.config.reading import ReadingSettings
from gpudcis.diagnostics.parity import FEATURE_TOLERANCE, SCORE_TOLERANCE, compare_results
from gpudcis.diagnostics.synthetic import MPP, draw_slide
from gpudcis.errors import GpudcisError, InputError, SlideError
from gpudcis.kernels.device import CPU, Device, select_device
from gpudcis.models.bundle import load_bundle
from gpudcis.pipeline.detector import Detector
from gpudcis.pipeline.provenance import get_library_versions
from gpudcis.result import Result
from gpudcis.slides import open_slide
from gpudcis.slides.decoders.registry import DECODERS
from gpudcis.slides.decoders.validation import COLOR_TOLERANCE

SLIDE_SIZE_MM = (1.2, 0.9)
type _StatusAndDetail = tuple[Literal["ok", "skipped", "FAILED"], str]


class CheckResult(NamedTuple):
    """The outcome of one check. `status` is `ok`, `skipped` or `FAILED`."""

    name: str
    status: str
    detail: str


def run_checks(device: str = "auto", model: Path | None = None) -> Iterator[CheckResult]:
    """Yield the result of each check as it finishes, for the bundle at `model` (default: the bundled model).

    A missing GPU is a failure only if `device` is `cuda`. An exception in a check becomes a failed result.
    """
    with tempfile.TemporaryDirectory() as directory:
        checker = _InstallationChecker(device, model, Path(directory, "synthetic.tif"))
        checks: dict[str, Callable[[], _StatusAndDetail]] = {
            "versions": checker.check_versions,
            "GPU": checker.check_gpu,
            **{
                f"decoder {name}": partial(checker.check_decoder, name)
                for name in ("cuda-jpeg", "nvimgcodec", "cucim", "tiff", "openslide")
            },
            "model": checker.check_model,
            "CPU analysis": checker.check_analysis,
            "GPU parity": checker.check_parity,
        }
        for name, check in checks.items():
            try:
                yield CheckResult(name, *check())
            except Exception as error:  # A broken library can raise anything; the other checks still run.
                cause = str(error) if isinstance(error, GpudcisError) else f"{type(error).__name__}: {error}"
                yield CheckResult(name, "FAILED", " ".join(cause.split())[:400])


class _InstallationChecker:
    def __init__(self, device_name: str, model: Path | None, path: Path) -> None:
        self._device_name, self._model_path, self._slide_path = device_name, model, path
        self._device: Device = CPU

    @cached_property
    def _drawn_slide_path(self) -> Path:
        draw_slide(self._slide_path, size_mm=SLIDE_SIZE_MM)
        return self._slide_path

    @cached_property
    def _cpu_result(self) -> Result:
        return self._analyse_slide("cpu")

    def check_versions(self) -> _StatusAndDetail:
        versions = {"Python": platform.python_version()} | get_library_versions()
        return "ok", ", ".join(f"{name} {version}" for name, version in versions.items())

    def check_gpu(self) -> _StatusAndDetail:
        if self._device_name == "cpu":
            return "skipped", "not checked, because --device is cpu"
        try:
            self._device = select_device("cuda")
        except InputError as error:
            return ("FAILED" if self._device_name == "cuda" else "skipped"), str(error)
        runtime = self._device.xp.cuda.runtime
        gpu, driver, count = runtime.getDeviceProperties(0), runtime.driverGetVersion(), runtime.getDeviceCount()
        return "ok", (
            f"{gpu['name'].decode()} (the first of {count}), {gpu['totalGlobalMem'] / 2**30:.0f} GiB, "
            f"compute capability {gpu['major']}.{gpu['minor']}, driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        )

    def check_decoder(self, name: str) -> _StatusAndDetail:
        """Compare decoder `name` with OpenSlide. NVIDIA's decoders are optional: the host decodes without them."""
        is_optional = DECODERS[name].reader or DECODERS[name].kernel_reader
        if is_optional and not self._device.cuda:
            return "skipped", "used only with a GPU"
        try:
            pixels = self._read_pixels(name, self._device)
        except SlideError as error:
            if not is_optional:
                raise
            return "skipped", f"a slower decoder will be used: {str(error).removeprefix(f'{self._drawn_slide_path}: ')}"
        difference = np.abs(pixels.astype(np.int16) - self._read_pixels("openslide", CPU)).mean()
        return (
            "ok" if difference <= COLOR_TOLERANCE else "FAILED"
        ), f"{difference:.1f} of 255 mean difference from OpenSlide"

    def check_model(self) -> _StatusAndDetail:
        bundle = load_bundle(self._model_path)
        return "ok", f"{bundle.directory}, digest {bundle.digest[:12]}, threshold {bundle.threshold:.2f}"

    def check_analysis(self) -> _StatusAndDetail:
        result = self._cpu_result
        return "ok", f"{result.tissue_mm2:.2f} mm² of synthetic tissue; regions found: {len(result.regions)}"

    def check_parity(self) -> _StatusAndDetail:
        if not self._device.cuda:
            return "skipped", "no GPU, so no CUDA code has run"
        parity = compare_results(self._cpu_result, self._analyse_slide("cuda"))
        if not parity.same_regions:
            return "FAILED", "the GPU and the CPU find different tissue or regions: use --device cpu"
        return ("ok" if parity.is_within_tolerance else "FAILED"), (
            f"the same regions; features differ by {parity.feature_error:.1g} (limit {FEATURE_TOLERANCE:g}), "
            f"scores by {parity.score_error:.1g} (limit {SCORE_TOLERANCE:g})"
        )

    def _read_pixels(self, decoder: str, device: Device) -> np.ndarray:
        with open_slide(
            self._drawn_slide_path, device=device, settings=ReadingSettings.model_validate({"decoder": decoder})
        ) as slide:
            return device.to_host(slide.read_region(MPP, 0, 0, *slide.get_shape(MPP)))

    def _analyse_slide(self, device: str) -> Result:
        result = Detector(device=device, model=self._model_path).analyse(self._drawn_slide_path)
        if result.status != "ok":
            raise SlideError(result.error or "no tissue was found in the synthetic slide")
        return result
