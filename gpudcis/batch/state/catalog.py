"""Lists the results in an output directory. The result directories are authoritative, and the journal caches them."""

import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.batch.state import metadata as metadata_file
from gpudcis.batch.state.journal import Journal, JournalEntry
from gpudcis.batch.state.lineage import has_same_content, parse_superseded_name
from gpudcis.batch.state.metadata import read_metadata
from gpudcis.batch.state.store import RECORD_NAME, STATE_DIRECTORY_NAME
from gpudcis.errors import InputError
from gpudcis.report import SummaryRow, read_summary_row
from gpudcis.slides.digest import compute_file_digests, list_content_files
from gpudcis.slides.discovery import is_hidden
from gpudcis.utils.urls import is_url


def read_summary_rows(output_directory: Path) -> list[SummaryRow]:
    """Return the rows of the worklist. This writes nothing, so it is safe beside a running instance.

    Raises `OSError` if the journal cannot be read, and `InputError` if it is from a newer release.
    """
    journal = Journal(output_directory / STATE_DIRECTORY_NAME)
    reconcile_journal(journal, output_directory, verify_all=False)
    return [entry.row for entry in journal if entry.row]


def find_slide_file(result_directory: Path) -> Path | None:
    """Return the local slide of a result, or None if it is remote, is gone, or has been replaced by another slide.

    The whole slide is read only if its sizes or timestamps have changed since the analysis.
    """
    metadata = read_metadata(result_directory)
    if not metadata or is_url(metadata.source) or not os.path.exists(metadata.source):  # noqa: PTH110 - never raises
        return None
    with suppress(OSError):
        files = list_content_files(Path(metadata.source))
        is_untouched = compute_fingerprint(files) == metadata.fingerprint
        if is_untouched or has_same_content(metadata, files, compute_file_digests(files)):
            return files[0]
    return None


def reconcile_journal(journal: Journal, output_directory: Path, *, verify_all: bool) -> None:
    """Make `journal` agree with the result directories, without flushing it.

    With `verify_all`, every entry is compared with its directory's metadata, and not only those that can be stale.
    """
    remove_deleted_results(journal, output_directory)
    known_names = set()
    for entry in journal:
        if not entry.has_directory:
            continue
        known_names.add(entry.name)
        if verify_all or entry.unfinished_count or not entry.result_id:
            metadata = read_metadata(output_directory / entry.name)
            if not metadata or metadata.get_id() == entry.result_id:
                continue
            if entry.failed and not entry.result_id:  # From release 0.1.0. The directory may hold an earlier result.
                journal.put_entry(entry.model_copy(update={"result_id": metadata.get_id()}))
            else:
                journal.put_entry(_replace_outcome(entry, read_entry(output_directory, entry.name)))
    for name in _find_result_directories(output_directory, known_names):
        journal.put_entry(_replace_outcome(journal.get_entry(name), read_entry(output_directory, name)))


def remove_deleted_results(journal: Journal, output_directory: Path) -> None:
    """Remove the entries whose result has been deleted from `output_directory`."""
    for entry in journal:
        if entry.has_directory and not _is_result_directory(f"{output_directory}/{entry.name}"):
            journal.remove_entry(entry.name)


def read_entry(output_directory: Path, name: str) -> JournalEntry:
    """Build the journal entry of the result directory `name`. A damaged result gives a failed row."""
    metadata = read_metadata(output_directory / name)
    try:
        row = read_summary_row(output_directory / name)
    except InputError as error:
        row = SummaryRow(slide=name, status="failed", error=str(error))
    slide_digest = row.slide_digest or (metadata and metadata.slide_digest)
    values = {"slide": name, "superseded_by": parse_superseded_name(name), "slide_digest": slide_digest}
    return JournalEntry(
        name=name,
        row=row.model_copy(update=values),
        outcome_key=metadata.result_key if metadata and row.status != "failed" else None,
        fingerprint=metadata.fingerprint if metadata else None,
        has_directory=True,
        result_id=metadata.get_id() if metadata else None,
        event_id=metadata.get_id() if metadata else None,
    )


def _replace_outcome(old: JournalEntry | None, new: JournalEntry) -> JournalEntry:
    values = {"attempt_key": old.attempt_key, "unfinished_count": old.unfinished_count} if old else {}
    return new.model_copy(update=values)


def _is_result_directory(path: str) -> bool:
    return os.access(f"{path}/{RECORD_NAME}", os.F_OK) or os.access(f"{path}/{metadata_file.FILE_NAME}", os.F_OK)


def _find_result_directories(output_directory: Path, known_names: Container[str]) -> Iterator[str]:
    """Yield the names of the result directories that are not in `known_names`, except in nested output directories."""
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        try:
            with os.scandir(f"{output_directory}/{prefix}") as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError:
            continue
        if prefix and STATE_DIRECTORY_NAME in names:
            continue
        for name in sorted(f"{prefix}{name}" for name in names if not is_hidden(name)):
            if name not in known_names:
                if _is_result_directory(f"{output_directory}/{name}"):
                    yield name
                pending_prefixes.append(f"{name}/")
