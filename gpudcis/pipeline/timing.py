"""Wall-clock time and progress of the pipeline's stages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpudcis.utils.progress import FractionCallback, ProgressCallback

_PROGRESS_RANGES = {
    "open": (0, 0.02),
    "tissue": (0.02, 0.55),
    "ducts": (0.55, 0.6),
    "regions": (0.6, 0.98),
    "classify": (0.98, 1),
}


class StageTimer:
    """Times the stages of one slide, and reports their progress to `progress` as a fraction of the whole slide."""

    def __init__(self, progress: ProgressCallback | None) -> None:
        self._progress, self._start = progress, time.perf_counter()
        self._timings_s: dict[str, float] = {}

    @contextmanager
    def time_stage(self, name: str) -> Iterator[FractionCallback]:
        """Add the duration of the block to stage `name`, unless it raises. Yields the stage's progress callback."""
        (first, last), start = _PROGRESS_RANGES[name], time.perf_counter()
        yield lambda fraction: self._progress(name, first + fraction * (last - first)) if self._progress else None
        self._timings_s[name] = self._timings_s.get(name, 0) + time.perf_counter() - start

    def get_timings_s(self) -> dict[str, float]:
        """Return the seconds of each completed stage, and the seconds since construction as `total`."""
        return {**self._timings_s, "total": time.perf_counter() - self._start}
