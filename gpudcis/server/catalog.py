"""The slides of an output directory, kept current while another process writes to it."""

import hashlib
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

from gpudcis.batch.state.catalog import read_summary_rows
from gpudcis.errors import GpudcisError, InputError
from gpudcis.report import SummaryRow
from gpudcis.report.images import OVERVIEW_FILE
from gpudcis.report.schema import RECORD_FILE, read_record
from gpudcis.reviews import ReviewStore
from gpudcis.server.open_result import OpenResult, read_file_version
from gpudcis.slides.digest import compute_slide_digest

MAX_OPEN_RESULTS = 6
_MAX_REFRESH_FRACTION = 0.1
"""The largest fraction of the time that is spent listing the output directory."""
_MIN_CACHED_REFRESH_S = 0.05
"""A listing that is faster than this is repeated for every request."""


class UnknownSlideError(GpudcisError):
    """No slide has the requested id."""


def compute_slide_id(name: str) -> str:
    """Return the id of the slide `name` in URLs, which therefore hold no file name and no path."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


class Catalog:
    """The worklist rows and open results of `output_directory`, whose reviews are in `store`. Safe across threads."""

    def __init__(self, output_directory: Path, store: ReviewStore) -> None:
        self._store = store
        self._digests: dict[tuple[str, str | None], str] = {}
        self.output_directory = output_directory.resolve()
        self._rows: dict[str, SummaryRow] = {}
        self._expiry_time = 0.0
        self._open_results: LRUCache[str, OpenResult] = LRUCache(MAX_OPEN_RESULTS)
        self._rows_lock, self._results_lock = threading.Lock(), threading.Lock()

    def read_rows(self) -> dict[str, SummaryRow]:
        """Return the current rows by slide id. On a large directory they may be some seconds old."""
        with self._rows_lock:
            if (start_time := time.monotonic()) >= self._expiry_time:
                self._rows = {compute_slide_id(row.slide): row for row in self._list_rows()}
                elapsed_s = time.monotonic() - start_time
                self._expiry_time = start_time + (elapsed_s > _MIN_CACHED_REFRESH_S) * elapsed_s / _MAX_REFRESH_FRACTION
            return self._rows

    def get_row(self, slide_id: str) -> SummaryRow:
        """Return the last row read for `slide_id`. Raises `UnknownSlideError`."""
        row = self._rows.get(slide_id) or self.read_rows().get(slide_id)
        if row is None:
            raise UnknownSlideError("no such slide; its result may have been deleted")
        return row

    def open_result(self, slide_id: str, *, keep_open: bool = True) -> OpenResult:
        """Return the current result of `slide_id`. Raises `UnknownSlideError`, or `InputError` if it has none."""
        row = self.get_row(slide_id)
        with self._results_lock:
            result = self._open_results.get(slide_id)
            if result is None or not result.is_current:
                directory = (self.output_directory / row.slide).resolve()
                if not directory.is_relative_to(self.output_directory):
                    raise InputError("the result is a link to a directory outside the output directory")
                result = OpenResult(directory, lambda: row.slide_digest or self._compute_digest(row.slide))
                if keep_open:
                    self._open_results[slide_id] = result
            return result

    def _list_rows(self) -> list[SummaryRow]:
        """Return the rows. A result without a digest gets one if its slide has the size of a reviewed slide."""
        try:
            rows = read_summary_rows(self.output_directory)
        except OSError as error:
            raise InputError(f"{self.output_directory}: cannot list the results: {error.strerror}") from error
        indices = [index for index, row in enumerate(rows) if row.status != "failed" and not row.slide_digest]
        sizes = {(info.width, info.height) for info in self._store.read_slides().values()} if indices else set()
        for index in indices if sizes else ():
            with suppress(InputError):
                name = rows[index].slide
                if (info := read_record(self.output_directory / name).slide) and (info.width, info.height) in sizes:
                    rows[index] = rows[index].model_copy(update={"slide_digest": self._compute_digest(name)})
        return rows

    def _compute_digest(self, name: str) -> str | None:
        """Identify the slide of a result that the Python API wrote: by its file or, without one, by its overview."""
        directory = self.output_directory / name
        key = name, read_file_version(directory / RECORD_FILE)
        for path in (read_record(directory).path, directory / OVERVIEW_FILE):
            with suppress(OSError):
                self._digests[key] = self._digests.get(key) or compute_slide_digest(path)
        return self._digests.get(key)
