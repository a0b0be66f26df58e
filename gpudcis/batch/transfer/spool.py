"""Downloads remote slides ahead of the workers, into a directory of bounded size."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpudcis.batch.discovery.inputs import compute_remote_fingerprint, list_input_files
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.transfer.outage import OutageTracker, run_in_background
from gpudcis.config import Settings
from gpudcis.remote import find_slide, open_source
from gpudcis.remote.base import RemoteError, RemoteNotFoundError

_MAX_CONCURRENT_DOWNLOADS = 4
_MAX_ATTEMPTS = 5
"""For a slide whose download fails although its server responds."""


class _SlideDownloadError(RemoteError):
    """The download failed, but the server responds and lists the slide."""


@dataclass
class _Download:
    requested: SlideInput
    directory: Path
    size_bytes: int
    future: Future[SlideInput]
    downloaded: SlideInput | None = None


class Spool:
    """Keeps downloads in `directory`, which it empties. Only the transfers run outside the calling thread."""

    def __init__(self, directory: Path, settings: Settings, outage_limit_s: float | None) -> None:
        self._directory, self._settings = directory, settings
        self._outage = OutageTracker(outage_limit_s)
        self._requested: dict[str, SlideInput] = {}
        self._waiting: dict[str, SlideInput] = {}
        self._downloads: list[_Download] = []
        self._failure_counts: Counter[str] = Counter()
        shutil.rmtree(directory, ignore_errors=True)

    @property
    def pending_count(self) -> int:
        """The number of slides that are waiting or downloading."""
        return len(self._waiting) + sum(not download.downloaded for download in self._downloads)

    @property
    def problem(self) -> str | None:
        """The current outage, if any."""
        return self._outage.problem if self.pending_count else None

    def is_requested(self, slide: SlideInput) -> bool:
        """Return whether this version of `slide` has been requested and not yet released."""
        return self._requested.get(slide.name) == slide

    def request_slide(self, slide: SlideInput) -> None:
        """Schedule the download of `slide`, in place of any earlier request for its name."""
        self._requested[slide.name] = self._waiting[slide.name] = slide

    def collect_slides(self, is_in_use: Callable[[SlideInput], bool]) -> list[SlideInput]:
        """Delete the slides that are no longer in use, start downloads, and return the slides that have arrived.

        Each has its local `files`, or an `error`.
        """
        arrived = []
        for download in list(self._downloads):
            if download.downloaded:
                if not is_in_use(download.downloaded):
                    self._release(download)
            elif download.future.done() and (slide := self._finish_download(download)):
                arrived.append(slide)
        self._start_downloads()
        return arrived

    def check_outage(self) -> None:
        """Raise `InputError` if downloads have been failing for the outage limit."""
        if self.pending_count:
            self._outage.check_limit()

    def close(self) -> None:
        """Delete all downloads."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start_downloads(self) -> None:
        while self._waiting and self._has_capacity(slide := next(iter(self._waiting.values()))):
            try:
                self._directory.mkdir(parents=True, exist_ok=True)
                directory = Path(tempfile.mkdtemp(dir=self._directory))
            except OSError as error:
                self._outage.record_failure(f"{self._directory}: {error.strerror}")
                break
            future = run_in_background(partial(_download_slide, self._waiting.pop(slide.name), directory))
            self._downloads.append(_Download(slide, directory, slide.get_size(), future))

    def _has_capacity(self, slide: SlideInput) -> bool:
        if self._outage.get_delay_s():
            return False
        if not self._downloads:
            return True
        active = [download for download in self._downloads if not download.downloaded]
        # A slide of unknown size is assumed to be as large as the largest in the spool.
        size_bytes = slide.get_size() or max(download.size_bytes for download in self._downloads)
        spooled_bytes = sum(download.size_bytes or size_bytes for download in self._downloads)
        free_bytes = shutil.disk_usage(self._directory).free - sum(download.size_bytes for download in active)
        return (
            len(active) < (_MAX_CONCURRENT_DOWNLOADS if size_bytes and not self._outage.problem else 1)
            and len(self._downloads) < self._settings.remote.spool_slides
            and spooled_bytes + size_bytes <= self._settings.remote.spool_mb * 1e6
            and free_bytes - size_bytes > 2e6 * self._settings.batch.min_free_mb
        )

    def _finish_download(self, download: _Download) -> SlideInput | None:
        requested, is_current = download.requested, self.is_requested(download.requested)
        try:
            slide = download.future.result()
        except (RemoteError, OSError) as error:
            message = str(error) if isinstance(error, RemoteError) else f"{self._directory}: {error.strerror}"
            self._failure_counts[requested.name] += isinstance(error, _SlideDownloadError)
            if not isinstance(error, RemoteNotFoundError) and self._failure_counts[requested.name] < _MAX_ATTEMPTS:
                self._release(download)
                if is_current:
                    self.request_slide(requested)
                self._outage.record_failure(message)
                return None
            slide = replace(requested, error=f"{message}; it will be tried again")
        self._outage.record_success()
        del self._failure_counts[requested.name]
        download.downloaded, download.size_bytes = slide, slide.get_size()
        return slide if is_current else None

    def _release(self, download: _Download) -> None:
        shutil.rmtree(download.directory, ignore_errors=True)
        self._downloads.remove(download)
        if self._requested.get(download.requested.name) is download.requested:
            del self._requested[download.requested.name]


def _download_slide(slide: SlideInput, directory: Path) -> SlideInput:
    assert slide.remote
    try:
        path = open_source(slide.remote.url).download_slide(slide.remote, directory)
    except RemoteError as error:
        # Listing the slide again tells an outage from a slide that was deleted, has changed or is itself faulty.
        current = find_slide(slide.remote.url)
        if (fingerprint := compute_remote_fingerprint(current)) == slide.fingerprint:
            raise _SlideDownloadError(str(error)) from None
        shutil.rmtree(directory)
        directory.mkdir(mode=0o700)
        return _download_slide(replace(slide, remote=current, fingerprint=fingerprint), directory)
    return replace(slide, files=list_input_files(path))
