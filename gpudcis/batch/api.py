"""Runs slides through the supervised workers and returns their results, without an output directory."""

import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from gpudcis.batch.discovery.inputs import create_local_input, create_remote_input
from gpudcis.batch.jobs import Job, SlideInput
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.transfer.outage import retry_during_outage
from gpudcis.batch.transfer.spool import Spool
from gpudcis.batch.workers.local_pool import LocalPool
from gpudcis.errors import InputError
from gpudcis.remote import find_slide
from gpudcis.remote.base import RemoteNotFoundError, RemoteSlide
from gpudcis.result import Result
from gpudcis.utils.urls import is_url

_MAX_LOOKAHEAD = 32
"""The most slides that are started before the caller has taken their results."""
_TICK_S = 0.1


def iterate_results(sources: Iterable[Path | str], config: RunConfig, *, mpp: float | None = None) -> Iterator[Result]:
    """Yield one result for each path or URL in `sources`, in order. `mpp` overrides every file's pixel size.

    A slide that is missing or that crashes its worker `batch.attempts` times gives a failed result. Raises
    `InputError` if the device, the model or a remote service cannot be used. Closing the iterator stops the workers.
    """
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudcis-", ignore_cleanup_errors=True))
        )
        batch = stack.enter_context(closing(_ResultBatch(config, directory)))
        slides = (
            replace(slide, name=f"{index}/{slide.name}", mpp=mpp)
            for index, slide in enumerate(_create_input(source, config) for source in sources)
        )
        pending_names: deque[str] = deque()
        while True:
            for slide in islice(slides, _MAX_LOOKAHEAD - len(pending_names)):
                pending_names.append(slide.name)
                batch.add_slide(slide)
            if not pending_names:
                return
            yield batch.wait_for_result(pending_names.popleft())


def _create_input(source: Path | str, config: RunConfig) -> SlideInput:
    if not is_url(source):
        return create_local_input(Path(source).name, Path(source))
    url = str(source)
    try:
        return create_remote_input(retry_during_outage(partial(find_slide, url), config.settings.remote.outage_limit_s))
    except RemoteNotFoundError as error:
        return replace(create_remote_input(RemoteSlide(url.partition("?")[0], "")), error=str(error))


class _ResultBatch:
    def __init__(self, config: RunConfig, directory: Path) -> None:
        self._config, self._directory = config, directory
        self._pool = LocalPool(config)
        self._spool = Spool(directory / "spool", config.settings, config.settings.remote.outage_limit_s)
        self._queue: deque[SlideInput] = deque()
        self._unfinished_names: set[str] = set()
        self._results: dict[str, Result] = {}
        self._failure_counts: Counter[str] = Counter()

    def add_slide(self, slide: SlideInput) -> None:
        self._unfinished_names.add(slide.name)
        if slide.error:
            self._finish_slide(slide, Result(Path(slide.source), "failed", slide.error))
        elif slide.files:
            self._queue.append(slide)
        else:
            self._spool.request_slide(slide)

    def wait_for_result(self, name: str) -> Result:
        while name not in self._results:
            for slide in self._spool.collect_slides(lambda slide: slide.name in self._unfinished_names):
                self.add_slide(slide)
            self._spool.check_outage()
            self._dispatch_jobs()
            for job, outcome in self._pool.collect_outcomes(_TICK_S):
                slide = job.slide
                if outcome.kind == "unusable":
                    raise InputError(outcome.error)
                self._failure_counts[slide.name] += 1
                if outcome.result:
                    self._finish_slide(slide, outcome.result)
                elif self._failure_counts[slide.name] < self._config.settings.batch.attempts:
                    self._queue.appendleft(slide)
                else:
                    message = f"{slide.source}: {outcome.error or outcome.kind}"
                    self._finish_slide(slide, Result(Path(slide.source), "failed", message))
        self._dispatch_jobs()  # The workers stay busy while the caller uses this result.
        return self._results.pop(name)

    def close(self) -> None:
        self._pool.close()

    def _dispatch_jobs(self) -> None:
        self._pool.start_workers(len(self._queue) + self._spool.pending_count)
        while self._queue and self._pool.has_capacity(exclusive=False):
            self._pool.submit_job(Job(self._queue.popleft(), self._directory, self._directory, returns_result=True))

    def _finish_slide(self, slide: SlideInput, result: Result) -> None:
        self._unfinished_names.discard(slide.name)
        del self._failure_counts[slide.name]
        self._results[slide.name] = replace(
            result, path=Path(slide.source), url=slide.source if is_url(slide.source) else None
        )
