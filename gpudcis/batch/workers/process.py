"""The parent's handle on one worker process. A crash or a timeout is reported as an `Outcome`."""

import signal
import time
from contextlib import suppress

from gpudcis.batch.jobs import Job, JobProgress, Outcome, WorkerReady
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.workers.launcher import ChildProcess

_STARTUP_TIMEOUT_S = 300
_MAX_JOBS_PER_WORKER = 500
"""Bounds the effect of a memory leak in a native library."""


class WorkerProcess:
    """Configures the newly spawned `child` to work on `device`."""

    def __init__(self, child: ChildProcess, config: RunConfig, device: str, thread_count: int) -> None:
        self._child, self.connection = child, child.connection
        self.ready: WorkerReady | None = None
        self.job: Job | None = None
        self.progress = JobProgress("starting", 0.0)
        self.is_alive = True
        self._job_count = 0
        self._timeout_s = config.settings.batch.time_limit_s
        self._last_progress_time = time.monotonic()
        self._send_message((config, device, thread_count))

    @property
    def is_idle(self) -> bool:
        """Whether the worker has loaded its model and has no job."""
        return bool(self.ready and not self.job)

    def start_job(self, job: Job, thread_count: int) -> None:
        """Send `job` to the idle worker."""
        self.job, self.progress, self._last_progress_time = job, JobProgress("opening", 0.0), time.monotonic()
        self._send_message((job, thread_count))

    def poll_outcome(self, timeout_s: float = 0) -> Outcome | None:
        """Read pending messages, waiting up to `timeout_s` for the first.

        Return an `Outcome` if the job finished, the process exited or `batch.time_limit_s` elapsed; otherwise None.
        """
        try:
            self.connection.poll(timeout_s)
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, Outcome):
                    return self._finish_job(message)
                if isinstance(message, WorkerReady):
                    self.ready = message
                elif message != self.progress:
                    self.progress, self._last_progress_time = message, time.monotonic()
        except (EOFError, OSError):
            return self._finish_job(Outcome("crashed", _describe_exit(self._child.wait_for_exit())))
        limit_s = self._timeout_s if self.ready else max(self._timeout_s, _STARTUP_TIMEOUT_S)
        if not self.is_idle and time.monotonic() - self._last_progress_time > limit_s:
            error = f"no progress within the time limit of {limit_s:g} s (batch.time_limit_s), at {self.progress.stage}"
            return self._finish_job(Outcome("crashed", error))
        return None

    def kill(self) -> None:
        """Kill the process and close its connection."""
        self.is_alive = False
        self._child.close()

    def _finish_job(self, outcome: Outcome) -> Outcome:
        self.job = None
        self._job_count += 1
        if outcome.kind in ("crashed", "unusable", "disk_full") or self._job_count >= _MAX_JOBS_PER_WORKER:
            self.kill()
        return outcome

    def _send_message(self, message: object) -> None:
        with suppress(OSError):  # The next `poll_outcome` reports that the process exited.
            self.connection.send(message)


def _describe_exit(return_code: int | None) -> str:
    if return_code == -signal.SIGKILL:
        return "the worker was killed, most often for running out of memory"
    if return_code is not None and return_code < 0:
        return f"the worker crashed ({signal.strsignal(-return_code)})"
    return f"the worker crashed (exit status {return_code})"
