"""Exponential backoff for an unavailable service, and the threads on which transfers run."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from gpudcis.batch.monitoring.events import log_event
from gpudcis.errors import InputError
from gpudcis.remote.base import RemoteUnavailableError

_MAX_BACKOFF_S = 60


class OutageTracker:
    """Decides when to retry one service, and whether an outage has outlasted `limit_s` (None: no limit)."""

    def __init__(self, limit_s: float | None) -> None:
        self.problem: str | None = None
        """The latest error, while the outage lasts."""
        self._limit_s = limit_s
        self._start_time = self._failure_time = self._retry_time = self._backoff_s = 0.0

    def get_delay_s(self) -> float:
        """Return the time until the next request is allowed."""
        return max(0.0, self._retry_time - time.monotonic())

    def record_failure(self, message: str) -> None:
        """Lengthen the backoff after a request failed with the error `message`."""
        now = time.monotonic()
        if not self.problem:
            self._start_time, self._backoff_s = now, 0.0
        if now >= self._retry_time:  # Concurrent requests that fail together count once.
            self._backoff_s = min(_MAX_BACKOFF_S, 2 * self._backoff_s or 1)
            self._retry_time = now + self._backoff_s
            log_event("outage", f"{message}; retrying in {self._backoff_s:g} s.", level=logging.WARNING)
        self.problem, self._failure_time = message, now

    def check_limit(self) -> None:
        """Raise `InputError` if requests have been failing for the time limit."""
        elapsed_s = self._failure_time - self._start_time
        if self.problem and self._limit_s is not None and elapsed_s >= self._limit_s:
            raise InputError(
                f"{self.problem}; stopped after {elapsed_s:.0f} s (remote.outage_limit_s is {self._limit_s:g}); "
                "run the command again to continue"
            )

    def record_success(self) -> None:
        """End the outage, if there is one."""
        if self.problem:
            log_event("recovered", f"Transfers have resumed after {time.monotonic() - self._start_time:.0f} s.")
        self.problem, self._retry_time = None, 0.0


def retry_during_outage[T](function: Callable[[], T], limit_s: float) -> T:
    """Call `function` until it raises no `RemoteUnavailableError`. Raises `InputError` after `limit_s`."""
    tracker = OutageTracker(limit_s)
    while True:
        try:
            value = function()
        except RemoteUnavailableError as error:
            tracker.record_failure(str(error))
            tracker.check_limit()
            time.sleep(tracker.get_delay_s())
        else:
            tracker.record_success()
            return value


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread. Unlike an executor's thread, a stalled transfer then cannot delay exit."""
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future
