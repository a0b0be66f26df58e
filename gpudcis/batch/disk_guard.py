"""Pauses the work while the output disk is full."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.state.store import ResultStore, is_disk_full

_MAX_BACKOFF_S = 60


class DiskGuard:
    """Tracks whether `store` has `min_free_mb` of free space and accepts writes."""

    def __init__(self, store: ResultStore, min_free_mb: float) -> None:
        self.is_paused = False
        self._store, self._min_free_mb = store, min_free_mb
        self._resume_time = self._backoff_s = 0.0

    def get_problem(self) -> str | None:
        """Return why the work is paused, if it is."""
        if not self.is_paused:
            return None
        return (
            f"the disk of {self._store.output_directory} is full ({self._store.get_free_mb():.0f} MB free); "
            "free some space to continue"
        )

    def check_space(self) -> bool:
        """Pause or resume according to the free space, and return whether jobs may start."""
        self._set_paused(time.monotonic() < self._resume_time or self._store.get_free_mb() < self._min_free_mb)
        return not self.is_paused

    @contextmanager
    def pause_if_full(self) -> Iterator[None]:
        """Pause, and suppress the error, if the block fails on a full disk."""
        try:
            yield
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.record_failure()

    def record_failure(self) -> None:
        """Pause with exponential backoff. A quota does not show in the free space, so only a write can test it."""
        if time.monotonic() >= self._resume_time:
            self._backoff_s = min(_MAX_BACKOFF_S, 2 * self._backoff_s or 1)
            self._resume_time = time.monotonic() + self._backoff_s
        self._set_paused(True)

    def record_success(self) -> None:
        """Reset the backoff."""
        self._backoff_s = 0

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            if is_paused:
                log_event("paused", f"Paused: {self.get_problem()}", level=logging.ERROR)
            else:
                log_event("resumed", "Retrying the output disk.")
