"""The index of finished slides: it decides what to skip, records outcomes and keeps the worklist current."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from uuid import uuid4

from gpudcis.batch.fingerprints import compute_key
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.state.catalog import read_entry, reconcile_journal, remove_deleted_results
from gpudcis.batch.state.journal import Journal, JournalEntry
from gpudcis.batch.state.lineage import find_previous_result, get_specimen, inherit_details, read_specimen
from gpudcis.batch.state.metadata import ResultMetadata, read_metadata
from gpudcis.batch.state.row_bindings import bind_row, drop_stale_row
from gpudcis.batch.state.store import ResultStore, is_disk_full, write_text_durably
from gpudcis.batch.state.user_files import RERUN_NOTE_NAME, is_result_intact, list_user_files
from gpudcis.batch.state.worklist_writer import WorklistWriter
from gpudcis.errors import InputError
from gpudcis.report import SummaryRow, read_summary_row
from gpudcis.slides.discovery import is_hidden

_WORKLIST_TIME_FRACTION = 0.05
"""The largest fraction of the scheduler's time that is spent on rewriting the worklist."""
_MAX_WORKLIST_DELAY_S = 30
_DELETION_CHECK_TIME_FRACTION = 0.005


class ResultIndex:
    """The outcomes in a locked `store`, judged against `config` and cached in `journal`."""

    def __init__(self, store: ResultStore, journal: Journal, config: RunConfig) -> None:
        self._store, self._journal, self._config = store, journal, config
        self._output_directory = store.output_directory
        self._worklist_writer = WorklistWriter(store)
        self._worklist_revision = -1
        self._next_worklist_time = self._next_deletion_check_time = 0.0
        self._discovery_errors: Mapping[str, str] = {}
        store.recover_transactions()
        for entry in journal:
            # Without a directory or a key, a row describes a temporary condition, such as a missing file.
            if not (entry.has_directory or entry.outcome_key or entry.unfinished_count):
                journal.remove_entry(entry.name)
        reconcile_journal(journal, self._output_directory, verify_all=True)

    @property
    def worklist_path(self) -> Path:
        """The worklist's page."""
        return self._worklist_writer.page_path

    def get_fingerprints(self) -> dict[str, str | None]:
        """Return the fingerprint that each slide had at its last outcome."""
        return {entry.name: entry.fingerprint for entry in self._journal}

    def get_failed_names(self) -> set[str]:
        """Return the names of the slides whose last outcome is a failure."""
        return {entry.name for entry in self._journal if entry.failed}

    def check_no_whole_slide_results(self, names: Collection[str]) -> None:
        """Raise `InputError` if any of the slides `names` has a whole-slide result, current or superseded."""
        for entry in self._journal:
            if entry.has_directory and entry.row and (entry.row.superseded_by or entry.name) in names:
                # After a failed rerun, the journal's row does not describe the result in the directory.
                row = read_entry(self._output_directory, entry.name).row
                if row and row.status == "ok" and row.roi_mm2 is None:
                    raise InputError(
                        f"{self._output_directory / entry.name}: holds a whole-slide result, which a run with --roi "
                        "could replace; use another output directory, or delete that result"
                    )

    def get_valid_row(self, slide: SlideInput) -> SummaryRow | None:
        """Return the slide's stored outcome if its files, the model and the settings are unchanged."""
        directory = self._output_directory / slide.name
        metadata, entry = read_metadata(directory), self._journal.get_entry(slide.name)
        self._bind_row(slide, metadata)  # The result may be from `run`, which binds no rows.
        slide = self._inherit_details(slide, metadata)
        result_key = self._config.compute_result_key(slide)
        if (
            metadata
            and not metadata.failed
            and metadata.result_key == result_key
            and is_result_intact(directory, metadata)
        ):
            if not entry or entry.outcome_key != result_key:
                if (entry := read_entry(self._output_directory, slide.name)).failed:
                    return None
                (directory / RERUN_NOTE_NAME).unlink(missing_ok=True)
                self._journal.put_entry(entry)
            return entry.row
        if entry and entry.outcome_key == self._config.compute_attempt_key(slide):
            return entry.row if metadata or not entry.has_directory else None
        return None

    def get_unfinished_count(self, slide: SlideInput) -> int:
        """Return how many jobs for `slide` were started and never ended, across restarts."""
        entry = self._journal.get_entry(slide.name)
        return entry.unfinished_count if entry and entry.attempt_key == self._config.compute_attempt_key(slide) else 0

    def add_unfinished_count(self, slide: SlideInput, increment: int) -> None:
        """Record the start (`increment` 1) or the end (-1) of a job for `slide`."""
        entry = self._journal.get_entry(slide.name) or JournalEntry(name=slide.name)
        count = max(0, self.get_unfinished_count(slide) + increment)
        attempt_key = self._config.compute_attempt_key(slide)
        self._journal.put_entry(entry.model_copy(update={"attempt_key": attempt_key, "unfinished_count": count}))

    def record_result(self, slide: SlideInput, staging_directory: Path, previous_name: str | None) -> SummaryRow:
        """Publish a staged result. `previous_name` is the earlier result of the same slide, if there is one.

        A failure does not replace a successful result of the same slide, and nothing replaces that of another slide.
        """
        row, directory = read_summary_row(staging_directory), self._output_directory / slide.name
        try:
            self._store.inherit_permissions(staging_directory, previous_name or slide.name)
            self._claim_directory(slide, previous_name)
            if row.status == "failed" and self._has_successful_result(slide.name):
                return self._put_failure(slide, row.error or "", keeps_result=True)
            self._store.publish_result(staging_directory, slide.name)
        except OSError as error:
            if is_disk_full(error):
                raise
            message = f"{directory}: cannot store the result: {error.strerror}"
            return self._put_failure(slide, message, keeps_result=previous_name == slide.name)
        entry, metadata = read_entry(self._output_directory, slide.name), read_metadata(directory)
        self._bind_row(slide, metadata)
        if self._drop_stale_row(slide, metadata) != slide:
            message = f"{slide.name}: its manifest row is ignored, because it labelled an earlier slide of that name."
            log_event("stale_manifest_row", message, level=logging.WARNING, slide=slide.name)
        if entry.failed:
            attempt_key = self._config.compute_attempt_key(self._inherit_details(slide, metadata))
            entry = entry.model_copy(update={"outcome_key": attempt_key})
        else:
            self._remove_companion_results(slide)
        self._journal.put_entry(entry)
        return entry.row or row

    def record_failure(self, slide: SlideInput, message: str) -> SummaryRow:
        """List `slide` as failed with the error `message`, without writing a result directory."""
        previous_name = find_previous_result(self._output_directory, slide, ())
        try:
            self._claim_directory(slide, previous_name)
        except OSError as error:
            if is_disk_full(error):
                raise
        return self._put_failure(slide, message, keeps_result=bool(previous_name))

    def set_discovery_errors(self, errors: Mapping[str, str]) -> None:
        """List exactly these unreadable directories and invalid manifests as failed rows, by name."""
        for name in self._discovery_errors.keys() - errors.keys():
            self._journal.remove_entry(name)
        for name, message in errors.items() - self._discovery_errors.items():
            self._journal.put_entry(JournalEntry(name=name, row=SummaryRow(slide=name, status="failed", error=message)))
        self._discovery_errors = errors

    def flush_journal(self) -> None:
        """Write the buffered journal entries."""
        self._journal.flush()

    def flush(self, *, final: bool = False) -> None:
        """Write the journal. When due, or if `final` is set, also drop deleted results and write the worklist."""
        self._journal.flush()
        start_time = time.monotonic()
        if final or start_time >= self._next_deletion_check_time:
            start_cpu_time = time.thread_time()
            remove_deleted_results(self._journal, self._output_directory)
            delay_s = (time.thread_time() - start_cpu_time) / _DELETION_CHECK_TIME_FRACTION
            self._next_deletion_check_time = start_time + max(self._config.settings.batch.poll_s, delay_s)
        if final:
            self._journal.compact()
        if self._worklist_revision == self._journal.row_revision or (
            start_time < self._next_worklist_time and not final
        ):
            return
        self._journal.compact()
        try:
            self._worklist_writer.write_rows(entry.row for entry in self._journal if entry.row)
        except OSError as error:
            self._next_worklist_time = start_time + _MAX_WORKLIST_DELAY_S
            if final or is_disk_full(error):
                raise
            # On an SMB share, a spreadsheet program locks summary.csv while the file is open.
            log_event("worklist", f"Cannot update the worklist; will retry: {error}", level=logging.WARNING)
        else:
            self._worklist_revision = self._journal.row_revision
            delay_s = (time.monotonic() - start_time) / _WORKLIST_TIME_FRACTION
            self._next_worklist_time = start_time + min(_MAX_WORKLIST_DELAY_S, delay_s)

    def _bind_row(self, slide: SlideInput, metadata: ResultMetadata | None) -> None:
        with suppress(OSError):  # As on a full disk. It is repeated whenever a slide of this name is enqueued.
            bind_row(self._output_directory, slide, metadata)

    def _drop_stale_row(self, slide: SlideInput, metadata: ResultMetadata | None) -> SlideInput:
        slide_digest = metadata.slide_digest if metadata and metadata.fingerprint == slide.fingerprint else None
        return drop_stale_row(self._output_directory, slide, lambda: slide_digest)

    def _inherit_details(self, slide: SlideInput, metadata: ResultMetadata | None) -> SlideInput:
        slide = self._drop_stale_row(slide, metadata)
        if not metadata or metadata.fingerprint != slide.fingerprint:
            return slide
        entry = self._journal.get_entry(slide.name)
        if entry and entry.row and entry.outcome_key == metadata.result_key:
            return inherit_details(slide, metadata, get_specimen(entry.row))
        return inherit_details(slide, metadata, read_specimen(self._output_directory / slide.name))

    def _claim_directory(self, slide: SlideInput, previous_name: str | None) -> None:
        """Move another slide's result away from `slide.name`, and move this slide's superseded result back."""
        if previous_name == slide.name:
            return
        if self._store.has_result(slide.name):
            if self._is_disposable_failure(slide):
                self._store.remove_result(slide.name)
            else:
                superseded_name = self._store.supersede_result(slide.name)
                self._move_entry(slide.name, superseded_name)
                message = f"{slide.name}: is now another slide; the earlier result is kept as {superseded_name}."
                log_event("superseded", message, level=logging.WARNING, slide=slide.name, kept_as=superseded_name)
        if previous_name:
            self._store.rename_result(previous_name, slide.name)
            self._move_entry(previous_name, slide.name)

    def _is_disposable_failure(self, slide: SlideInput) -> bool:
        """Return whether the directory only records that the same file failed before, as a partial copy does."""
        directory = self._output_directory / slide.name
        metadata = read_metadata(directory)
        return bool(
            metadata
            and metadata.failed
            and metadata.source == slide.source
            and (slide.specimen.patient is None or read_specimen(directory).patient in (None, slide.specimen.patient))
            and all(is_hidden(path.name) for path in list_user_files(directory))
        )

    def _move_entry(self, old_name: str, new_name: str) -> None:
        old_entry, entry = self._journal.get_entry(old_name), read_entry(self._output_directory, new_name)
        if old_entry and old_entry.event_id == entry.event_id:
            entry = entry.model_copy(update={"delivered_to": old_entry.delivered_to})
        self._journal.remove_entry(old_name)
        self._journal.put_entry(entry)

    def _has_successful_result(self, name: str) -> bool:
        return self._store.has_result(name) and not read_entry(self._output_directory, name).failed

    def _put_failure(self, slide: SlideInput, message: str, *, keeps_result: bool) -> SummaryRow:
        directory = self._output_directory / slide.name
        metadata = read_metadata(directory)
        slide = self._drop_stale_row(slide, metadata)
        specimen = slide.specimen
        if keeps_result and metadata:
            specimen = inherit_details(slide, metadata, read_specimen(directory)).specimen
        if keeps_result and self._has_successful_result(slide.name):
            note = "The results here are from an earlier run on this slide. The latest attempt failed:"
            try:
                write_text_durably(directory / RERUN_NOTE_NAME, f"{note}\n{message}\n")
            except OSError as error:
                if is_disk_full(error):
                    raise
            message += " (its directory keeps an earlier result)"
        row = SummaryRow(slide=slide.name, status="failed", error=message, **specimen._asdict())
        attempt_key = self._config.compute_attempt_key(self._inherit_details(slide, metadata))
        entry = JournalEntry(
            name=slide.name,
            row=row,
            outcome_key=None if slide.error else attempt_key,
            fingerprint=slide.fingerprint,
            has_directory=bool(metadata),
            result_id=metadata.get_id() if metadata else None,
            # The same temporary condition is reported again by every run, and must count as one event.
            event_id=compute_key(slide.name, slide.source, attempt_key, message) if slide.error else uuid4().hex,
        )
        previous = self._journal.get_entry(slide.name)
        if not previous or previous.event_id != entry.event_id:
            self._journal.put_entry(entry)
        return row

    def _remove_companion_results(self, slide: SlideInput) -> None:
        """Retire the results of companion files that arrived first and were analysed as slides of their own."""
        for companion in slide.files[1:]:
            name = str(PurePosixPath(slide.name).with_name(companion.name))
            if name != slide.name and self._journal.get_entry(name):
                directory = self._output_directory / name
                metadata, current = read_metadata(directory), read_metadata(self._output_directory / slide.name)
                if not metadata or not current or metadata.source != str(companion):
                    continue
                is_part = set(metadata.part_digests or [metadata.slide_digest]) <= set(current.part_digests)
                if (is_part or metadata.failed) and not list_user_files(directory):
                    self._store.remove_result(name)
                    self._journal.remove_entry(name)
                else:
                    self._move_entry(name, self._store.supersede_result(name))
