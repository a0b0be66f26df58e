"""A worker pool on a Dask cluster, whose nodes see the slides, the model and the output directory at the same paths.

Each Dask thread owns one supervised worker process, so crashes and timeouts are handled as on a single machine.
"""

import logging
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

from distributed import Client, Future, get_worker

from gpudcis.batch.jobs import Job, JobProgress, Outcome
from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.workers.launcher import ChildProcess
from gpudcis.batch.workers.planning import plan_thread_count
from gpudcis.batch.workers.process import WorkerProcess
from gpudcis.errors import InputError
from gpudcis.utils.resources import read_resource_limits

_EXTRA_JOB_COUNT = 4
"""Jobs submitted beyond the cluster's thread count, so that no thread idles and an adaptive cluster grows."""

_workers_by_thread: dict[int, tuple[str, WorkerProcess]] = {}
"""On a node: the batch ID and the worker process of each Dask thread."""


class DaskPool:
    """A `WorkerPool` on the Dask scheduler at `address`. Raises `InputError` if that is unreachable."""

    def __init__(self, config: RunConfig, address: str) -> None:
        self.device: str | None = None
        self._config, self._address = config, address
        self._batch_id = uuid4().hex
        self._jobs: dict[Future, Job] = {}
        self._done_futures: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._thread_count, self._next_count_time = -1, 0.0
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Its tracebacks would corrupt the JSON log.
        try:
            self._client = Client(address, timeout=15, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"{address}: cannot reach a Dask scheduler there: {error}") from error

    def start_workers(self, queued_count: int) -> None:
        if time.monotonic() < self._next_count_time:
            return
        try:
            count = sum(self._client.nthreads().values())
        except Exception as error:  # Dask raises many exception types for a lost connection.
            raise InputError(f"{self._address}: the Dask scheduler was lost; run the command again") from error
        if count != self._thread_count:
            log_event("cluster", f"The cluster at {self._address} runs {count} slides at once.", workers=count)
        self._thread_count, self._next_count_time = count, time.monotonic() + 5

    def has_capacity(self, *, exclusive: bool) -> bool:
        return self._thread_count > 0 and len(self._jobs) < self._thread_count + _EXTRA_JOB_COUNT

    def submit_job(self, job: Job) -> None:
        # The key omits the slide's name, because the dashboard shows keys without authentication.
        future = self._client.submit(_run_job_on_node, self._batch_id, self._config, job, key=f"slide-{uuid4().hex}")
        self._jobs[future] = job
        future.add_done_callback(self._done_futures.put)

    def collect_outcomes(self, timeout_s: float) -> list[tuple[Job, Outcome]]:
        try:
            future = self._done_futures.get(timeout=timeout_s)
        except queue.Empty:
            return []
        try:
            outcome = future.result(timeout=1)
        except TimeoutError:  # The node that held the outcome was lost, so Dask runs the job again.
            future.add_done_callback(self._done_futures.put)
            return []
        except Exception as error:
            outcome = Outcome("crashed", f"lost on the cluster ({type(error).__name__}: {str(error)[:200]})")
            self._next_count_time = 0
        if outcome.device and outcome.device != self.device:
            self.device = outcome.device
            log_event("device", f"A node is using the device {self.device}.", device=self.device)
        return [(self._jobs.pop(future), outcome)]

    def get_running_jobs(self) -> list[tuple[Job, JobProgress]]:
        return [(job, JobProgress("on the cluster", 0.0)) for job in self._jobs.values()]

    def close(self) -> None:
        with suppress(Exception):  # If the scheduler is lost, the next batch replaces these workers.
            self._client.cancel(list(self._jobs))
            self._client.run(_kill_workers_on_node, self._batch_id, callback_timeout=3)
        with suppress(Exception):
            self._client.close(timeout=2)


def _run_job_on_node(batch_id: str, config: RunConfig, job: Job) -> Outcome:
    if not job.staging_directory.parent.parent.is_dir():
        return Outcome("unusable", f"{job.output_directory}: is not visible on a cluster node; use shared storage")
    thread_count = plan_thread_count(read_resource_limits(), config.settings.batch, get_worker().state.nthreads)
    worker_batch_id, worker = _workers_by_thread.get(threading.get_ident(), (None, None))
    if worker and worker.is_alive and (worker_batch_id != batch_id or worker.poll_outcome()):
        worker.kill()
    if not worker or not worker.is_alive:
        # dask-cuda lists each Dask worker's own GPU first in CUDA_VISIBLE_DEVICES, which the process inherits.
        worker = WorkerProcess(ChildProcess(), config, config.device, thread_count)
        _workers_by_thread[threading.get_ident()] = batch_id, worker
    # Dask runs a job again when it loses a node, and that node may still be writing.
    job = replace(job, staging_directory=job.staging_directory.with_name(uuid4().hex))
    while True:
        if worker.is_idle:
            worker.start_job(job, thread_count)
        if outcome := worker.poll_outcome(timeout_s=1):
            return outcome


def _kill_workers_on_node(batch_id: str) -> None:
    for worker_batch_id, worker in list(_workers_by_thread.values()):
        if worker_batch_id == batch_id:
            worker.kill()
