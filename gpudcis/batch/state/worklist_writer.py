"""Writes `summary.csv` and `index.html` without destroying a file that a user put there or edited."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.state.metadata import check_format_version
from gpudcis.batch.state.store import ResultStore, write_text_durably
from gpudcis.batch.state.user_files import keep_edited_file
from gpudcis.report import SummaryRow, write_worklist
from gpudcis.slides.digest import compute_file_digests
from gpudcis.utils.atomic_write import copy_permissions

FORMAT_VERSION = 1
FILE_NAME = "worklist.json"
_FALLBACK_PREFIX = "gpudcis-"


class _WrittenFiles(BaseModel):
    format: int = FORMAT_VERSION
    digests: dict[str, list[str]] = {}
    """For each file name, the digests of the last two versions: a kill can leave either one in place."""


class WorklistWriter:
    """Replaces the worklist of a locked `store`.

    An edited worklist file is renamed, as in `summary.edited.csv`. An unrelated file of the same name stays, and the
    worklist file gets the prefix `gpudcis-`.
    """

    def __init__(self, store: ResultStore) -> None:
        self.page_path = store.output_directory / "index.html"
        """Where the worklist's page was last written."""
        self._store, self._state_path = store, store.state_directory / FILE_NAME
        self._unrelated_paths: set[Path] = set()
        self._digests: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            stored = _WrittenFiles.model_validate_json(self._state_path.read_bytes())
            check_format_version(self._state_path, stored.format, FORMAT_VERSION)
            self._digests = stored.digests

    def write_rows(self, rows: Iterable[SummaryRow]) -> None:
        """Write the worklist of `rows`. Raises `OSError`."""
        staging_directory = self._store.allocate_staging_directory()
        try:
            staging_directory.mkdir(parents=True)
            write_worklist(staging_directory, rows)
            for path in sorted(staging_directory.iterdir()):
                target = self._choose_target(path.name)
                self._replace_file(path, target)
                if path.name == "index.html":
                    self.page_path = target
        finally:
            self._store.discard_staging_directory(staging_directory)

    def _choose_target(self, name: str) -> Path:
        target = self._store.output_directory / name
        if name in self._digests or not os.path.lexists(target) or _has_worklist_signature(target):
            return target
        if target not in self._unrelated_paths:
            self._unrelated_paths.add(target)
            message = f"{target} was not written by gpudcis; writing {_FALLBACK_PREFIX}{name} instead."
            log_event("worklist", message, level=logging.WARNING)
        return target.with_name(_FALLBACK_PREFIX + name)

    def _replace_file(self, path: Path, target: Path) -> None:
        copy_permissions(target, path)
        current_digests = compute_file_digests([target]) if target.is_file() else []
        if current_digests and _is_edited(target, current_digests[0], self._digests.get(target.name)):
            keep_edited_file(target, target)
            current_digests = []
        self._digests[target.name] = current_digests + compute_file_digests([path])
        write_text_durably(self._state_path, json.dumps(_WrittenFiles(digests=self._digests).model_dump()))
        try:
            path.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from error


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2048).removeprefix(b"\xef\xbb\xbf")


def _has_worklist_signature(path: Path) -> bool:
    """Recognise a worklist file of which there is no record: one from release 0.1.0, or after the state was lost."""
    head = _read_head(path)
    if path.suffix == ".csv":
        return head.startswith(b"slide,patient,") and b",invasive_flagged," in head
    return b"<title>Worklist" in head and b"gpudcis" in head


def _is_edited(path: Path, digest: str, written_digests: list[str] | None) -> bool:
    if not path.stat().st_size:
        return False
    if written_digests is not None:
        return digest not in written_digests
    columns = os.fsdecode(_read_head(path).splitlines()[0]).split(",") if path.suffix == ".csv" else []
    return not _has_worklist_signature(path) or not set(columns) <= set(SummaryRow.model_fields)
