"""The detector: a loaded model on a device, which turns a slide into a `Result`."""

from pathlib import Path

import numpy as np

from gpudcis.config import Settings
from gpudcis.errors import InputError, SlideError
from gpudcis.kernels.device import select_device
from gpudcis.pipeline.model_loader import load_model
from gpudcis.pipeline.provenance import build_provenance
from gpudcis.pipeline.roi import RoiReader
from gpudcis.pipeline.stages import Findings, ThreadPools, run_stages
from gpudcis.pipeline.timing import StageTimer
from gpudcis.result import Result
from gpudcis.slides.reader import ARRAY_PATH, open_slide
from gpudcis.utils.progress import ProgressCallback
from gpudcis.utils.resources import read_resource_limits
from gpudcis.utils.thread_pool import ThreadPool

_MAX_GPU_STREAMS = 6
"""More concurrent blocks than this use GPU memory without adding throughput."""
_MAX_CPU_BLOCKS = 16


class Detector:
    """Analyses local slides with one model on one device. `gpudcis.Detector` extends it, and names its arguments."""

    def __init__(
        self,
        *,
        device: str = "auto",
        model: Path | str | None = None,
        settings: Settings | None = None,
        threshold: float | None = None,
        threads: int | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold is {threshold}: give a number from 0 to 1")
        self.device = select_device(device)
        self._model, self.settings = load_model(model, settings or Settings())
        self.model_directory, self.threads = None if model is None else Path(model).absolute(), threads
        self.threshold = self._model.bundle.threshold if threshold is None else threshold
        self.invasive_threshold = self._model.bundle.invasive_threshold
        thread_count = threads or read_resource_limits().cpu_count
        block_count = min(thread_count, _MAX_GPU_STREAMS if self.device.cuda else _MAX_CPU_BLOCKS)
        self._pools = ThreadPools(ThreadPool(block_count, self.device.use_worker_stream), ThreadPool(thread_count))

    def analyse(
        self,
        path: Path | str | np.ndarray,
        mpp: float | None = None,
        progress: ProgressCallback | None = None,
        *,
        default_mpp: float | None = None,
        roi: RoiReader | None = None,
    ) -> Result:
        """Analyse the local slide or uint8 (height, width, 3) RGB array `path`, or only its region of interest `roi`.

        `mpp`, in µm per level-0 pixel, overrides the file's pixel size. `default_mpp` applies only if the file has no
        usable pixel size; a slide that it contradicts fails.
        A slide that cannot be analysed raises no error: its result has the status `failed` and the cause in `error`.
        """
        timer, info, decoder, outline = StageTimer(progress), None, None, None
        try:
            with timer.time_stage("open"):
                slide = open_slide(
                    path, mpp=mpp, default_mpp=default_mpp, device=self.device, settings=self.settings.reading
                )
            with slide:
                info = slide.info
                outline = roi(info) if roi else None
                findings = run_stages(slide, self._model, self.settings, self.threshold, self._pools, timer, outline)
                decoder = slide.decoder  # Read last, since a fallback decoder may have been used.
        except SlideError as error:
            findings = Findings("failed", str(error))
        return Result(
            path=ARRAY_PATH if isinstance(path, np.ndarray) else Path(path),
            status=findings.status,
            error=findings.error,
            slide=info,
            regions=findings.regions,
            threshold=self.threshold,
            invasive_threshold=self.invasive_threshold,
            warnings=[*self._model.warnings, *findings.warnings],
            timings_s=timer.get_timings_s(),
            provenance=build_provenance(self._model.bundle.digest, self.settings, self.device.name, decoder),
            features=findings.features,
            roi=outline,
            **vars(findings.tissue),
        )
