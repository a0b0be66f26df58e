"""The loop that `run` and `watch` share: enqueue unfinished slides, dispatch them, retry, and record outcomes."""

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpudcis.batch.discovery.inputs import list_input_files
from gpudcis.batch.disk_guard import DiskGuard
from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.batch.jobs import Job, Outcome, SlideInput
from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.monitoring.heartbeat import Heartbeat, HeartbeatListener, write_heartbeat
from gpudcis.batch.state.result_index import ResultIndex
from gpudcis.batch.state.store import ResultStore
from gpudcis.batch.transfer.delivery import DeliveryQueue
from gpudcis.batch.transfer.spool import Spool
from gpudcis.batch.workers.local_pool import WorkerPool
from gpudcis.config.batch import BatchSettings
from gpudcis.errors import InputError
from gpudcis.report import SummaryRow

_TICK_S = 0.25
_TRANSFER_TICK_S = 0.05
_HEARTBEAT_INTERVAL_S = 5


@dataclass
class _Task:
    slide: SlideInput
    size_bytes: int
    failure_count: int = 0
    final_error: str | None = None


class Scheduler:
    """Downloads slides through `spool`, runs them on `pool`, records them in `index` and drives `deliveries`.

    It updates `heartbeat` and passes it to `listeners`.
    """

    def __init__(
        self,
        store: ResultStore,
        index: ResultIndex,
        pool: WorkerPool,
        spool: Spool,
        deliveries: DeliveryQueue,
        settings: BatchSettings,
        heartbeat: Heartbeat,
        listeners: Sequence[HeartbeatListener],
    ) -> None:
        self.outcomes: dict[str, SummaryRow] = {}
        """The outcome of each slide that was finished or skipped."""
        self.skipped_count = 0
        self._store, self._index, self._pool, self._settings = store, index, pool, settings
        self._spool, self._deliveries, self._disk = spool, deliveries, DiskGuard(store, settings.min_free_mb)
        self._heartbeat, self._listeners = heartbeat, listeners
        self._is_watching = heartbeat.command == "watch"
        self._inbox_problem: str | None = None
        self._queue: OrderedDict[str, _Task] = OrderedDict()
        self._running: dict[str, _Task] = {}
        self._changed_while_running: dict[str, SlideInput] = {}
        self._enqueued_bytes = self._finished_bytes = 0
        self._last_progress_time = time.monotonic()
        self._last_heartbeat: tuple[float, tuple] = (0.0, ())

    @property
    def is_busy(self) -> bool:
        """Whether any slide is downloading, queued or in progress, or any delivery is outstanding."""
        return bool(self._queue or self._running or self._spool.pending_count or self._deliveries.pending_count)

    @property
    def device(self) -> str | None:
        """The workers' device, once a worker has reported it."""
        return self._pool.device

    def set_inbox_state(self, arriving: dict[str, str], problem: str | None) -> None:
        """Set the arriving slides and the inbox's problem that the heartbeat reports."""
        self._heartbeat.arriving, self._inbox_problem = arriving, problem

    def enqueue_slide(self, slide: SlideInput, *, retry_failed: bool = False) -> None:
        """Enqueue `slide`, unless its stored outcome is valid. With `retry_failed`, a stored failure is not."""
        if self._spool.is_requested(slide):
            return
        if task := self._running.get(slide.name):
            if task.slide != slide:
                self._changed_while_running[slide.name] = slide
        elif not (task := self._queue.get(slide.name)) or task.slide != slide:
            if task:
                self._enqueued_bytes -= self._queue.pop(slide.name).size_bytes
            row = None if slide.error else self._index.get_valid_row(slide)
            if row and not (retry_failed and row.status == "failed"):
                self._skip_slide(slide.name, row)
            elif slide.error:
                with self._disk.pause_if_full():
                    self._report_finished(self._index.record_failure(slide, slide.error), reused=False)
            elif slide.files:
                self._queue[slide.name] = task = _Task(slide, max(1, slide.get_size()))
                self._enqueued_bytes += task.size_bytes
            else:
                self._spool.request_slide(slide)

    def run_iteration(self, *, block: bool = True) -> None:
        """Dispatch jobs and record those that ended. With `block`, wait up to one tick for the workers."""
        for slide in self._spool.collect_slides(self._is_in_use):
            self.enqueue_slide(slide, retry_failed=True)
        with self._disk.pause_if_full():
            self._dispatch_jobs()
        is_transferring = self._spool.pending_count or self._deliveries.pending_count
        for job, outcome in self._pool.collect_outcomes(block * (_TRANSFER_TICK_S if is_transferring else _TICK_S)):
            self._handle_outcome(job, outcome)
        self._deliveries.update()
        with self._disk.pause_if_full():
            self._dispatch_jobs()
            self._index.flush()
        self._update_heartbeat()
        if not (self._queue or self._running):  # An outage ends a run only when no other work remains.
            self._spool.check_outage()
            if not self._spool.pending_count:
                self._deliveries.check_outage()

    def close(self) -> None:
        """Stop the workers and write the worklist. Abandoned jobs do not count as attempts."""
        abandoned = self._pool.get_running_jobs()
        self._pool.close()
        self._spool.close()
        for job, _ in abandoned:
            self._index.add_unfinished_count(job.slide, -1)
            self._store.discard_staging_directory(job.staging_directory)
        try:
            self._index.flush(final=True)
        except OSError as error:
            if not self._is_watching:  # `run` must not exit successfully with a stale worklist.
                raise
            log_event("worklist", f"The next start updates the worklist: {error}", level=logging.WARNING)

    def _is_in_use(self, slide: SlideInput) -> bool:
        task = self._queue.get(slide.name) or self._running.get(slide.name)
        return bool(task and task.slide is slide) or self._changed_while_running.get(slide.name) is slide

    def _skip_slide(self, name: str, row: SummaryRow) -> None:
        if name not in self.outcomes:
            self.skipped_count += 1
            if row.status == "failed" and not self._is_watching:
                message = f"{name}: failed before (--retry-failed tries it again): {row.error}"
                log_event("failed_before", message, level=logging.ERROR, row=row)
        self.outcomes[name] = row

    def _dispatch_jobs(self) -> None:
        # An idle watcher keeps one worker, which also reveals an unusable device or model immediately.
        self._pool.start_workers(
            len(self._queue) + self._spool.pending_count or (self._is_watching and not self._running)
        )
        while self._queue and self._disk.check_space():
            task = next(iter(self._queue.values()))
            slide, unfinished_count = task.slide, self._index.get_unfinished_count(task.slide)
            is_last_retry = task.failure_count + 1 == self._settings.attempts > 1
            exclusive = not task.final_error and (is_last_retry or unfinished_count > 1)
            if not self._pool.has_capacity(exclusive=exclusive):
                break
            if not task.final_error and unfinished_count >= 2 * self._settings.attempts:
                task.final_error = f"{slide.source}: gpudcis was killed {unfinished_count} times on it; out of memory?"
            self._index.add_unfinished_count(slide, +1)
            self._running[slide.name] = self._queue.pop(slide.name)
            staging_directory = self._store.allocate_staging_directory()
            job = Job(slide, self._store.output_directory, staging_directory, exclusive, task.final_error)
            try:
                self._index.flush_journal()
            finally:
                self._pool.submit_job(job)
            log_event("started", f"{slide.name}: started", slide=slide.name, attempt=task.failure_count + 1)
            self._last_progress_time = time.monotonic()

    def _handle_outcome(self, job: Job, outcome: Outcome) -> None:
        name, row = job.slide.name, None
        task = self._running.pop(name)
        self._last_progress_time = time.monotonic()
        self._index.add_unfinished_count(job.slide, -1)
        if outcome.kind == "unusable":
            raise InputError(outcome.error)
        with self._disk.pause_if_full():
            row = self._record_outcome(task, outcome)
        self._store.discard_staging_directory(job.staging_directory)
        if row:
            self._finished_bytes += task.size_bytes
            self._disk.record_success()
            self._report_finished(row, reused=outcome.kind == "reused")
        elif outcome.kind == "input_changed" and self._is_watching:  # The watcher reports it again when it is stable.
            self._enqueued_bytes -= task.size_bytes
        else:
            self._queue[name] = task
            self._queue.move_to_end(name, last=False)
        if changed_slide := self._changed_while_running.pop(name, None):
            self.enqueue_slide(changed_slide)

    def _report_finished(self, row: SummaryRow, *, reused: bool) -> None:
        self.outcomes[row.slide] = row
        self._heartbeat.finished += 1
        level = logging.ERROR if row.status == "failed" else logging.INFO
        log_event("finished", f"{row.slide}: {_describe_row(row)}", level=level, row=row, reused=reused)

    def _record_outcome(self, task: _Task, outcome: Outcome) -> SummaryRow | None:
        """Return the slide's row, or None if the slide needs another job."""
        slide = task.slide
        if outcome.staging_directory:
            return self._index.record_result(slide, outcome.staging_directory, outcome.previous_name)
        if outcome.kind == "disk_full":
            self._disk.record_failure()
            return None
        if outcome.kind == "input_changed":
            if self._is_watching:
                return None
            files = list_input_files(slide.path)
            task.slide = replace(slide, files=files, fingerprint=compute_fingerprint(files))
        if task.final_error:  # The worker could not even write the failed result.
            return self._index.record_failure(slide, task.final_error)
        task.failure_count += 1
        error = outcome.error or "the file changed while it was read"
        if task.failure_count < self._settings.attempts:
            log_event("retry", f"{slide.name}: retrying: {error}", level=logging.WARNING, slide=slide.name)
        else:
            task.final_error = f"{slide.source}: {error}; no attempts remain (batch.attempts is {task.failure_count})"
        return None

    def _get_stall_problem(self) -> str | None:
        if (elapsed_s := time.monotonic() - self._last_progress_time) > self._settings.time_limit_s + 60:
            return f"slides are queued, but no worker has made progress for {elapsed_s:.0f} s"
        return None

    def _get_external_problem(self) -> str | None:
        return self._disk.get_problem() or self._inbox_problem or self._spool.problem or self._deliveries.problem

    def _update_heartbeat(self) -> None:
        heartbeat, now = self._heartbeat, time.monotonic()
        if not self.is_busy:
            self._enqueued_bytes = self._finished_bytes = 0
        if self._disk.is_paused and not self._queue:
            self._disk.check_space()
        running = {job.slide.name: (state.stage, state.fraction) for job, state in self._pool.get_running_jobs()}
        if not (self._queue or self._running) or self._disk.is_paused or running != heartbeat.running:
            self._last_progress_time = now
        partial_bytes = sum(self._running[name].size_bytes * fraction for name, (_, fraction) in running.items())
        completed_bytes = self._finished_bytes + partial_bytes
        heartbeat.completed_fraction = completed_bytes / self._enqueued_bytes if self._enqueued_bytes else 1.0
        heartbeat.device, heartbeat.running = self.device, running
        heartbeat.queued, heartbeat.undelivered = (
            len(self._queue) + self._spool.pending_count,
            self._deliveries.pending_count,
        )
        stall_problem = self._get_stall_problem()
        heartbeat.problem, heartbeat.is_stalled = stall_problem or self._get_external_problem(), bool(stall_problem)
        for listener in self._listeners:
            listener(heartbeat)
        written_time, written_state = self._last_heartbeat
        state = (heartbeat.device, heartbeat.queued, set(running), len(heartbeat.arriving), heartbeat.problem is None)
        if now - written_time > (_HEARTBEAT_INTERVAL_S if state == written_state else _TICK_S):
            self._last_heartbeat, heartbeat.updated = (now, state), time.time()
            with self._disk.pause_if_full():
                write_heartbeat(self._store, heartbeat)


def _describe_row(row: SummaryRow) -> str:
    if row.status != "ok":
        return f"failed: {row.error}" if row.status == "failed" else "no tissue found"
    findings = [name for name, flagged in (("DCIS", row.flagged), ("invasion", row.invasive_flagged)) if flagged]
    summary = f"flagged for {' and '.join(findings)}" if findings else "not flagged"
    summary += "" if row.roi_mm2 is None else " in the region of interest only"
    return " ".join([f"{summary}, DCIS score {row.score:.2f}.", *row.warnings])
