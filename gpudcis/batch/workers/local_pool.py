"""The worker pool interface, and the pool of worker processes on this machine."""

import logging
import os
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Protocol

from gpudcis.batch.jobs import Job, JobProgress, Outcome, WorkerReady
from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.workers.launcher import ChildProcess
from gpudcis.batch.workers.planning import plan_thread_count, plan_workers
from gpudcis.batch.workers.process import WorkerProcess
from gpudcis.errors import InputError
from gpudcis.utils.resources import read_resource_limits

_MAX_FAILED_STARTS = 5


class WorkerPool(Protocol):
    """Runs jobs for the scheduler. Its methods raise `InputError` when no worker can be used."""

    device: str | None
    """None until a worker has reported its device."""

    def start_workers(self, queued_count: int) -> None:
        """Start the workers that `queued_count` waiting slides need."""

    def has_capacity(self, *, exclusive: bool) -> bool:
        """Return whether a job can be submitted now. An `exclusive` job requires that no other is running."""

    def submit_job(self, job: Job) -> None:
        """Start `job`. `has_capacity` must be true."""

    def collect_outcomes(self, timeout_s: float) -> list[tuple[Job, Outcome]]:
        """Wait up to `timeout_s` for a worker's message, and return the jobs that ended."""

    def get_running_jobs(self) -> list[tuple[Job, JobProgress]]:
        """Return the jobs in progress."""

    def close(self) -> None:
        """Stop all workers."""


@dataclass
class _Slot:
    gpu_index: int | None = None
    worker: WorkerProcess | None = None
    failed_start_count: int = 0


class LocalPool:
    """A `WorkerPool` whose first worker selects the device. Further workers start when slides are queued for them.

    `first_child`, if given, becomes the first worker.
    """

    def __init__(self, config: RunConfig, first_child: ChildProcess | None = None) -> None:
        self._first_child = first_child
        self.device: str | None = None
        self._config, self._settings = config, config.settings.batch
        self._limits = read_resource_limits()
        self._slots = [_Slot()]
        self._thread_count = plan_thread_count(self._limits, self._settings, 1)
        self._crash_gpu_indexes: dict[str, int | None] = {}

    def start_workers(self, queued_count: int) -> None:
        jobs, slot_count = [job for job, _ in self.get_running_jobs()], len(self._slots)
        required_count = 1 if any(job.exclusive for job in jobs) else min(slot_count, queued_count + len(jobs))
        self._thread_count = plan_thread_count(self._limits, self._settings, slot_count if required_count > 1 else 1)
        empty_slots = [slot for slot in self._slots if not slot.worker]
        # Later workers get the resolved device, so that `auto` cannot silently fall back to the CPU.
        device = self.device or self._config.device
        for slot in empty_slots[: max(0, required_count - slot_count + len(empty_slots))]:
            child, self._first_child = self._first_child or ChildProcess(_get_gpu_identifier(slot.gpu_index)), None
            slot.worker = WorkerProcess(child, self._config, device, self._thread_count)

    def has_capacity(self, *, exclusive: bool) -> bool:
        return bool(self._get_idle_slots()) and not any(
            exclusive or job.exclusive for job, _ in self.get_running_jobs()
        )

    def submit_job(self, job: Job) -> None:
        # The GPU may have caused the crash, so a retry prefers another one.
        crash_gpu_index = self._crash_gpu_indexes.pop(job.slide.name, -1)
        selected_slot = min(self._get_idle_slots(), key=lambda slot: slot.gpu_index == crash_gpu_index)
        if job.exclusive:
            for slot in self._slots:
                if slot is not selected_slot and slot.worker:  # An idle worker also holds memory.
                    slot.worker.kill()
                    slot.worker = None
        assert selected_slot.worker
        selected_slot.worker.start_job(job, self._thread_count)

    def collect_outcomes(self, timeout_s: float) -> list[tuple[Job, Outcome]]:
        wait([slot.worker.connection for slot in self._slots if slot.worker], timeout_s)
        finished = []
        for slot in list(self._slots):
            if not (worker := slot.worker):
                continue
            job, outcome = worker.job, worker.poll_outcome()
            if not worker.is_alive:
                slot.worker = None
            if worker.ready:
                slot.failed_start_count = 0
                if not self.device:
                    self._create_slots(worker.ready)
            elif outcome:
                self._handle_failed_start(slot, outcome)
            if job and outcome:
                finished.append((job, outcome))
                if outcome.kind == "crashed":
                    self._crash_gpu_indexes[job.slide.name] = slot.gpu_index
        return finished

    def get_running_jobs(self) -> list[tuple[Job, JobProgress]]:
        return [(slot.worker.job, slot.worker.progress) for slot in self._slots if slot.worker and slot.worker.job]

    def close(self) -> None:
        for slot in self._slots:
            if slot.worker:
                slot.worker.kill()

    def _get_idle_slots(self) -> list[_Slot]:
        return [slot for slot in self._slots if slot.worker and slot.worker.is_idle]

    def _create_slots(self, ready: WorkerReady) -> None:
        first_index, *other_indexes = plan_workers(self._limits, self._settings, ready.gpu_memory_bytes)
        self.device, self._slots[0].gpu_index = ready.device, first_index
        self._slots += map(_Slot, other_indexes)
        gpu_count, cpu_count = len(ready.gpu_memory_bytes), self._limits.cpu_count
        if gpu_count:
            description = f"{gpu_count} GPU{'s' * (gpu_count > 1)}"
        else:
            reason = ": no usable GPU was found" if self._config.device == "auto" else ""
            description = f"the CPU, with {cpu_count} core{'s' * (cpu_count > 1)}{reason}"
        log_event(
            "device",
            f"Using {description}.",
            device=ready.device,
            gpus=gpu_count,
            cores=cpu_count,
            workers=len(self._slots),
        )

    def _handle_failed_start(self, slot: _Slot, outcome: Outcome) -> None:
        slot.failed_start_count += 1
        if outcome.kind != "unusable" and slot.failed_start_count < _MAX_FAILED_STARTS:
            return
        error = (
            outcome.error if outcome.kind == "unusable" else f"workers cannot start: {outcome.error or outcome.kind}"
        )
        self._slots = [other for other in self._slots if other is not slot]
        if not self._slots:
            raise InputError(error)
        log_event("worker_lost", f"Continuing with one worker fewer: {error}", level=logging.ERROR, gpu=slot.gpu_index)


def _get_gpu_identifier(gpu_index: int | None) -> str | None:
    """Return the `CUDA_VISIBLE_DEVICES` value that selects this process's GPU number `gpu_index`."""
    if gpu_index is None:
        return None
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_gpus.split(",")[gpu_index].strip() if visible_gpus else str(gpu_index)
