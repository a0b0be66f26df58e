"""The public detector, for local files, URLs and arrays."""

import os
from collections.abc import Generator, Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np

from gpudcis.annotations.roi import find_roi_file, read_roi
from gpudcis.config import load_settings
from gpudcis.errors import InputError
from gpudcis.pipeline import detector as pipeline
from gpudcis.result import Result
from gpudcis.utils.progress import ProgressCallback
from gpudcis.utils.urls import is_url

type Source = str | os.PathLike[str] | np.ndarray
"""A slide's path, its `s3://` or DICOMweb URL, or a uint8 (height, width, 3) RGB array."""


class Detector(pipeline.Detector):
    """Analyses any number of slides with one model, which is loaded once, on one device.

    Args:
        device: `auto`, `cuda` or `cpu`.
        model: A model bundle's directory; None for the bundled model.
        settings: From `load_settings`; None for the defaults.
        threshold: The DCIS score, from 0 to 1, at which a region is flagged; None for the model's.
        threads: The thread count for one slide; None for one per CPU that affinity and cgroup limits allow.

    Raises:
        InputError: If the device, the model or `threshold` is invalid, or `settings` conflict with the model's.
    """

    def detect(
        self,
        source: Source,
        *,
        mpp: float | None = None,
        roi: Path | str | None = None,
        progress: ProgressCallback | None = None,
    ) -> Result:
        """Analyse one slide in this process.

        A slide that is missing or cannot be analysed gives the status `failed`, with the cause in `error`.

        Args:
            source: A path, a URL or an RGB array.
            mpp: µm per level-0 pixel. Required for an array; it overrides a file's value.
            roi: An annotation file that limits the analysis, or a directory with such a file for each slide.
            progress: Called with the stage's name and the completed fraction.

        Raises:
            InputError: If `source` has another type, an array has no `mpp`, or a URL's service cannot be used.
        """
        _check_source(source, mpp)
        if not is_url(source):
            return self._detect_local(source if isinstance(source, np.ndarray) else Path(source), mpp, roi, progress)
        from gpudcis.remote import fetch_slide
        from gpudcis.remote.base import RemoteNotFoundError

        url = str(source).partition("?")[0]
        try:
            with fetch_slide(str(source)) as path:
                result = self._detect_local(path, mpp, roi, progress)
        except RemoteNotFoundError as error:
            return Result(Path(url), "failed", str(error), url=url)
        return replace(result, path=Path(url), url=url, error=result.error and result.error.replace(str(path), url))

    def detect_many(
        self, sources: Iterable[Source], *, mpp: float | None = None, roi: Path | str | None = None
    ) -> Generator[Result]:
        """Yield one result for each of `sources`, in order. The arguments and errors are those of `detect`.

        Files and URLs are analysed in parallel by the worker processes of `gpudcis run`, under `settings.batch`, so a
        slide that crashes its decoder fails alone. Arrays are analysed in this process. Closing the generator stops
        the workers.
        """
        if isinstance(sources, str | os.PathLike) or (isinstance(sources, np.ndarray) and sources.ndim != 4):
            raise InputError("sources is one slide, expected an iterable of slides: put it in a list, or call detect")
        return self._iterate_results((_check_source(source, mpp) for source in sources), mpp, roi)

    def _iterate_results(
        self, sources: Iterable[Source], mpp: float | None, roi: Path | str | None
    ) -> Generator[Result]:
        from gpudcis.batch.api import iterate_results
        from gpudcis.batch.run_config import create_run_config

        batch_settings = self.settings.batch.model_copy(update={"threads": self.threads or self.settings.batch.threads})
        config = create_run_config(
            self.settings.model_copy(update={"batch": batch_settings}),
            device=self.device.name,
            model=self.model_directory,
            threshold=self.threshold,
            roi=None if roi is None else Path(roi),
        )
        for is_array, group in groupby(sources, lambda source: isinstance(source, np.ndarray)):
            if is_array:
                yield from (self.detect(rgb, mpp=mpp, roi=roi) for rgb in group)
            else:
                yield from iterate_results(map(os.fspath, cast(Iterable[str], group)), config, mpp=mpp)

    def _detect_local(
        self, source: Path | np.ndarray, mpp: float | None, roi: Path | str | None, progress: ProgressCallback | None
    ) -> Result:
        if roi is None:
            return self.analyse(source, mpp, progress)
        name = "array" if isinstance(source, np.ndarray) else source.name
        return self.analyse(source, mpp, progress, roi=lambda info: read_roi(find_roi_file(roi, name), info))


def detect(
    path: Source,
    *,
    device: str = "auto",
    mpp: float | None = None,
    model: Path | str | None = None,
    config: Path | str | None = None,
    threshold: float | None = None,
    roi: Path | str | None = None,
) -> Result:
    """Analyse one slide, as `Detector.detect` does. `config` is a settings file; check `status` before the score."""
    detector = Detector(device=device, model=model, settings=load_settings(config), threshold=threshold)
    return detector.detect(path, mpp=mpp, roi=roi)


def _check_source(source: Source, mpp: float | None) -> Source:
    if not isinstance(source, str | os.PathLike | np.ndarray):
        raise InputError(f"source has type {type(source).__name__}, expected a path, a URL or a NumPy RGB array")
    if isinstance(source, np.ndarray) and mpp is None:
        raise InputError("an array has no pixel size: give mpp, in micrometres per pixel")
    return source
