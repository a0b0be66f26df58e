"""The life cycle of one `run` or `watch` instance: the lock, signals, the worker pool and the main loop."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpudcis.batch.discovery.directory_watcher import DirectoryWatcher
from gpudcis.batch.discovery.inputs import check_directories_differ, collect_slides
from gpudcis.batch.discovery.remote_watcher import RemoteWatcher
from gpudcis.batch.discovery.watcher import Watcher
from gpudcis.batch.monitoring.events import attach_handler, log_event
from gpudcis.batch.monitoring.heartbeat import Heartbeat, HeartbeatListener, read_heartbeat, write_heartbeat
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.scheduler import Scheduler
from gpudcis.batch.state.journal import Journal, count_outcomes
from gpudcis.batch.state.result_index import ResultIndex
from gpudcis.batch.state.store import ResultStore
from gpudcis.batch.transfer.delivery import DeliveryQueue
from gpudcis.batch.transfer.destinations import create_destinations
from gpudcis.batch.transfer.spool import Spool
from gpudcis.batch.workers.launcher import ChildProcess
from gpudcis.batch.workers.local_pool import LocalPool, WorkerPool
from gpudcis.errors import InputError
from gpudcis.utils.urls import is_url

_MAX_ENQUEUE_TIME_S = 0.5
"""The longest time spent on enqueueing slides between two iterations of the scheduler."""


@dataclass(frozen=True)
class RunSummary:
    """The totals of one `run`."""

    slide_count: int
    counts: dict[str, int]
    """See `count_outcomes`."""
    skipped_count: int
    device: str | None
    stop_signal: int | None
    """The signal that ended the run early."""
    worklist_name: str
    """The file name of the worklist's page."""


class BatchRunner:
    """Analyses slides into `output_directory`, locally or on the Dask scheduler at `dask_address`.

    `first_child` is a worker that the caller has spawned early, and closes itself.
    The runner installs signal handlers, so it must run in the main thread. Its methods raise `InputError` if the
    inputs, the device, the model, the output directory or a remote service cannot be used.
    """

    def __init__(
        self,
        output_directory: Path,
        config: RunConfig,
        *,
        listeners: Sequence[HeartbeatListener] = (),
        first_child: ChildProcess | None = None,
        dask_address: str | None = None,
        retry_failed: bool = False,
    ) -> None:
        self._store, self._config, self._listeners = ResultStore(output_directory), config, listeners
        self._output_directory = self._store.output_directory
        self._dask_address, self._retry_failed = dask_address, retry_failed
        self._first_child = first_child
        self._destinations = create_destinations(config.settings.remote)
        self._stop_signal: int | None = None
        self._retry_requested = False

    def run_batch(self, inputs: Sequence[Path | str]) -> RunSummary:
        """Analyse the slides of `inputs` (files, directories, manifests and URLs), and deliver their outcomes."""
        outage_limit_s = self._config.settings.remote.outage_limit_s
        slides = collect_slides(inputs, self._output_directory, outage_limit_s)
        with self._open_scheduler("run", outage_limit_s) as (scheduler, index):
            if self._config.roi:
                index.check_no_whole_slide_results({slide.name for slide in slides})
            deadline = time.monotonic() + _MAX_ENQUEUE_TIME_S
            for slide in slides:
                scheduler.enqueue_slide(slide, retry_failed=self._retry_failed)
                if self._stop_signal:
                    break
                if time.monotonic() > deadline:
                    scheduler.run_iteration(block=False)
                    deadline = time.monotonic() + _MAX_ENQUEUE_TIME_S
            scheduler.run_iteration(block=False)
            while scheduler.is_busy and not self._stop_signal:
                scheduler.run_iteration()
        counts = count_outcomes(scheduler.outcomes.values())
        is_incomplete = len(scheduler.outcomes) < len(slides) or scheduler.is_busy
        stop_signal, worklist_name = self._stop_signal if is_incomplete else None, index.worklist_path.name
        return RunSummary(len(slides), counts, scheduler.skipped_count, scheduler.device, stop_signal, worklist_name)

    def watch_inbox(self, inbox: Path | str) -> None:
        """Analyse the slides that arrive in `inbox`, a directory or a URL, until SIGINT or SIGTERM."""
        if not is_url(inbox):
            if not Path(inbox).is_dir():
                raise InputError(f"{inbox}: is not a directory; name the directory in which slides arrive")
            check_directories_differ(Path(inbox), self._output_directory)
        with self._open_scheduler("watch", None) as (scheduler, index):
            watcher = self._create_watcher(inbox, index.get_fingerprints())
            retry_names = index.get_failed_names() if self._retry_failed else set()
            log_event("watching", f"Watching {watcher.location}; results go to {self._output_directory}.")
            with watcher.poll_in_background():
                while not self._stop_signal:
                    if self._retry_requested:
                        self._retry_requested, retry_names = False, index.get_failed_names()
                        watcher.request_slides(retry_names)
                    deadline = time.monotonic() + _MAX_ENQUEUE_TIME_S
                    while time.monotonic() < deadline and (slide := watcher.pop_ready_slide()):
                        scheduler.enqueue_slide(slide, retry_failed=slide.name in retry_names)
                        retry_names.discard(slide.name)
                    index.set_discovery_errors(watcher.errors)
                    scheduler.set_inbox_state(watcher.arriving, watcher.get_problem())
                    scheduler.run_iteration(block=time.monotonic() < deadline)
        log_event("stopped", "Stopped. Slides that were in progress are enqueued again at the next start.")

    @contextmanager
    def _open_scheduler(self, command: str, outage_limit_s: float | None) -> Iterator[tuple[Scheduler, ResultIndex]]:
        settings = self._config.settings.batch
        with ExitStack() as stack:
            stack.callback(self._store.unlock)
            self._acquire_lock()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                stack.callback(signal.signal, number, signal.signal(number, self._handle_signal))
            heartbeat, listeners = Heartbeat(command=command), list(self._listeners)
            with suppress(OSError):  # The scheduler writes it again, and reports the error.
                write_heartbeat(self._store, heartbeat)
            if settings.metrics_port:
                from gpudcis.batch.monitoring.prometheus import PrometheusExporter

                exporter = PrometheusExporter(settings.metrics_address, settings.metrics_port)
                stack.enter_context(attach_handler(stack.enter_context(closing(exporter))))
                listeners.append(exporter.update_gauges)
            try:
                journal = Journal(self._store.state_directory)
                index = ResultIndex(self._store, journal, self._config)
                spool = Spool(self._store.state_directory / "spool", self._config.settings, outage_limit_s)
                deliveries = DeliveryQueue(journal, self._output_directory, self._destinations, outage_limit_s)
                pool = self._create_pool()
                scheduler = Scheduler(self._store, index, pool, spool, deliveries, settings, heartbeat, listeners)
                with closing(scheduler):
                    yield scheduler, index
            except OSError as error:
                raise InputError(f"{error.filename or self._output_directory}: {error.strerror or error}") from error

    def _create_watcher(self, inbox: Path | str, known_fingerprints: dict[str, str | None]) -> Watcher:
        if is_url(inbox):
            return RemoteWatcher(str(inbox), self._config.settings, known_fingerprints)
        return DirectoryWatcher(Path(inbox), self._output_directory, self._config.settings.batch, known_fingerprints)

    def _create_pool(self) -> WorkerPool:
        if not self._dask_address:
            return LocalPool(self._config, self._first_child)
        try:
            from gpudcis.batch.workers.dask_pool import DaskPool
        except ImportError as error:
            raise InputError("--scheduler needs Dask: install gpudcis with the extra `dask`") from error
        return DaskPool(self._config, self._dask_address)

    def _acquire_lock(self) -> None:
        """Wait while another `run` holds the lock. Raise `InputError` if a `watch` holds it, which never ends."""
        start_time, has_logged = time.monotonic(), False
        while not self._store.try_lock():
            time.sleep(0.1)
            # Within 2 s, `status` releases its shared lock, a killed instance exits and a new one writes its heartbeat.
            if time.monotonic() - start_time > 2 and (other := read_heartbeat(self._store)):
                holder = f"`gpudcis {other.command}` (process {other.pid} on {other.host})"
                if other.command == "watch":
                    raise InputError(
                        f"{self._output_directory}: is in use by {holder}; stop it or use another output directory"
                    )
                if not has_logged:
                    log_event("waiting", f"Waiting for {holder} to finish with {self._output_directory}.")
                has_logged = True

    def _handle_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGUSR1:
            self._retry_requested = True
        else:
            self._stop_signal = number
