"""What the watchers of local and remote inboxes share: the polling thread, and the manifests in the inbox."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gpudcis.batch.discovery.inputs import apply_manifest_entry
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.monitoring.events import log_event
from gpudcis.errors import InputError, MissingColumnError
from gpudcis.manifest import ManifestEntry
from gpudcis.remote.base import RemoteError


class Watcher(ABC):
    """Polls the inbox `location` every `poll_s`, and is unhealthy if a poll makes no progress for `timeout_s`."""

    def __init__(self, location: str, poll_s: float, timeout_s: float) -> None:
        self.location = location
        self.arriving: dict[str, str] = {}
        """The reason why each slide is not yet ready."""
        self.errors: dict[str, str] = {}
        """The error of each unreadable directory and invalid manifest, by name."""
        self._poll_s, self._timeout_s = poll_s, timeout_s
        self._ready: deque[SlideInput] = deque()
        self._requested_names: deque[str] = deque()
        self._problem: str | None = None
        self._last_progress_time = time.monotonic()
        self._thread_error: Exception | None = None

    @abstractmethod
    def poll(self) -> None:
        """Check the inbox once."""

    @contextmanager
    def poll_in_background(self) -> Iterator[None]:
        """Poll in a thread within the block, so that a hung inbox blocks neither the workers nor shutdown."""
        stop_event = threading.Event()

        def poll_until_stopped() -> None:
            try:
                self.poll()
                while not stop_event.wait(self._poll_s):
                    self.poll()
            except Exception as error:
                self._thread_error = error

        threading.Thread(target=poll_until_stopped, daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def pop_ready_slide(self) -> SlideInput | None:
        """Remove and return the next slide that is ready, if any."""
        return self._ready.popleft() if self._ready else None

    def request_slides(self, names: Iterable[str]) -> None:
        """Report the slides `names` again at the next poll."""
        self._requested_names.extend(names)

    def get_problem(self) -> str | None:
        """Return why the inbox is unhealthy, if it is. Raises the exception that ended the polling thread."""
        if self._thread_error:
            raise self._thread_error
        if (elapsed_s := time.monotonic() - self._last_progress_time) > self._poll_s + self._timeout_s:
            return f"{self.location} has not responded for {elapsed_s:.0f} s"
        return self._problem

    def _set_errors(self, errors: dict[str, str]) -> None:
        for name in errors.keys() - self.errors.keys():
            log_event("unreadable", errors[name], level=logging.ERROR)
        self.errors = errors


@dataclass(frozen=True)
class TableFile:
    """A table in the inbox, which is a manifest if it has a `slide` column."""

    version: str
    modified_time: float
    read_entries: Callable[[], list[ManifestEntry]] = field(compare=False)


@dataclass(frozen=True)
class _LoadedTable:
    file: TableFile
    entries: list[ManifestEntry]
    error: str | None
    load_time: float


class InboxManifests:
    """The rows of an inbox's manifests, by slide. Where two list the same slide, the newer manifest applies."""

    def __init__(self, settle_s: float) -> None:
        self._settle_s = settle_s
        self._tables: dict[str, _LoadedTable] = {}
        self._entries: dict[str, ManifestEntry] = {}

    def update_tables(self, files: Mapping[str, TableFile]) -> bool:
        """Read the new and changed `files`, by name, and return whether any row may have changed."""
        tables = {}
        for name, file in files.items():
            table = self._tables.get(name)
            tables[name] = table if table and table.file == file else self._load_table(name, file, table)
        has_changed = tables.keys() != self._tables.keys() or any(
            tables[name] is not self._tables[name] for name in tables
        )
        if has_changed:
            ordered = sorted(tables.values(), key=lambda table: table.file.modified_time)
            self._entries = {entry.url or str(entry.slide): entry for table in ordered for entry in table.entries}
            self._tables = tables
        return has_changed

    def get_errors(self) -> dict[str, str]:
        """Return the error of each invalid manifest that has stopped changing."""
        deadline = time.monotonic() - self._settle_s
        return {
            name: table.error for name, table in self._tables.items() if table.error and table.load_time <= deadline
        }

    def apply_entry(self, slide: SlideInput, sources: Iterable[str]) -> SlideInput:
        """Return `slide` with the details of the row that names any of `sources`, its resolved paths or URLs."""
        entry = next(filter(None, map(self._entries.get, sources)), None) if self._entries else None
        return replace(apply_manifest_entry(slide, entry), has_inbox_row=True) if entry else slide

    def _load_table(self, name: str, file: TableFile, previous: _LoadedTable | None) -> _LoadedTable:
        try:
            return _LoadedTable(file, file.read_entries(), None, time.monotonic())
        except RemoteError:
            raise
        except InputError as error:
            # A manifest that is being saved is briefly invalid, so its earlier rows stay in force.
            entries = previous.entries if previous else []
            message: str | None = str(error)
            if isinstance(error, MissingColumnError):  # Its text quotes the first row, which can name a patient.
                is_manifest = entries or "manifest" in name.lower()
                message = f"{name}: has no column named slide; add it to the header row" if is_manifest else None
            return _LoadedTable(file, entries, message, time.monotonic())
