"""The journal (`ledger.jsonl`): the latest state of each slide, as appended lines of JSON.

Unlike a database, it is safe on network file systems and can be read while it is written. It need not survive a power
failure, because the metadata of each result directory is authoritative.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from gpudcis.batch.state.metadata import check_format_version
from gpudcis.batch.state.store import write_text_durably
from gpudcis.report import SummaryRow

FORMAT_VERSION = 1
FILE_NAME = "ledger.jsonl"


class JournalEntry(BaseModel):
    """The latest state of one slide."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    name: str
    row: SummaryRow | None = None
    """None until the slide has an outcome."""
    outcome_key: Annotated[str | None, Field(alias="settled")] = None
    """The result key of a successful `row`, or the attempt key of a failed one."""
    fingerprint: str | None = None
    has_directory: Annotated[bool, Field(alias="has_folder")] = False
    attempt_key: Annotated[str | None, Field(alias="trial")] = None
    unfinished_count: Annotated[int, Field(alias="starts")] = 0
    """Jobs started under `attempt_key` that never ended, as when the whole container runs out of memory."""
    result_id: str | None = None
    """The ID in the metadata of the slide's directory."""
    event_id: str | None = None
    """The ID of the outcome. It differs from `result_id` for a failure that left the directory unchanged."""
    delivered_to: tuple[str, ...] = ()
    """The IDs of the destinations that have received the outcome."""

    @property
    def failed(self) -> bool:
        """Whether the slide's latest outcome is a failure."""
        return bool(self.row and self.row.status == "failed")


class Journal:
    """The entries of the journal in `state_directory`. Changes are buffered until `flush`."""

    def __init__(self, state_directory: Path) -> None:
        self.row_revision = 0
        """Increases whenever a row is added, changed or removed."""
        self._path = state_directory / FILE_NAME
        self._has_obsolete_rows = False
        self._changed_names: dict[str, None] = {}
        self._entries: dict[str, JournalEntry] = {}
        self._buffered_lines: list[str] = []
        self._line_count = 0
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                self._line_count += 1
                try:
                    self._apply_record(json.loads(line))
                except (ValueError, TypeError, KeyError):  # A kill or a full disk can truncate a line.
                    self._has_obsolete_rows = True

    def __iter__(self) -> Iterator[JournalEntry]:
        return iter(list(self._entries.values()))

    def get_entry(self, name: str) -> JournalEntry | None:
        """Return the entry of the slide `name`, if any."""
        return self._entries.get(name)

    def put_entry(self, entry: JournalEntry) -> None:
        """Add `entry`, or replace the entry of the same name."""
        self._set_entry(entry)
        self._buffered_lines.append(_format_entry(entry))

    def remove_entry(self, name: str) -> None:
        """Remove the entry of the slide `name`, if there is one."""
        if self._delete_entry(name):
            self._buffered_lines.append(json.dumps({"name": name, "forgotten": True}))

    def pop_changed_names(self) -> list[str]:
        """Return the names of the entries that were loaded or put since the last call."""
        names, self._changed_names = list(self._changed_names), {}
        return names

    def flush(self) -> None:
        """Write the buffered changes. After an `OSError`, it can be called again."""
        if not self._buffered_lines:
            return
        if self._line_count > 2 * len(self._entries) + 1000 or not self._path.exists():
            self._rewrite_file()
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(f"\n{line}" for line in self._buffered_lines)
            self._line_count += len(self._buffered_lines)
            self._buffered_lines.clear()

    def compact(self) -> None:
        """Rewrite the file if it holds a removed or replaced row, which can identify a patient."""
        if self._has_obsolete_rows:
            self._rewrite_file()

    def _rewrite_file(self) -> None:
        lines = [json.dumps({"format": FORMAT_VERSION}), *map(_format_entry, self._entries.values())]
        write_text_durably(self._path, "\n".join(lines))
        self._line_count, self._buffered_lines, self._has_obsolete_rows = len(lines), [], False

    def _set_entry(self, entry: JournalEntry) -> None:
        old_row = old_entry.row if (old_entry := self._entries.get(entry.name)) else None
        if old_row is not entry.row and old_row != entry.row:
            self.row_revision += 1
            self._has_obsolete_rows |= old_row is not None
        self._entries[entry.name], self._changed_names[entry.name] = entry, None

    def _delete_entry(self, name: str) -> bool:
        if not self._entries.pop(name, None):
            return False
        self.row_revision += 1
        self._has_obsolete_rows = True
        return True

    def _apply_record(self, record: dict[str, Any]) -> None:
        if "format" in record:
            check_format_version(self._path, record["format"], FORMAT_VERSION)
        elif "forgotten" in record:
            self._delete_entry(record["name"])
        else:
            self._set_entry(JournalEntry.model_validate(record))


def count_outcomes(rows: Iterable[SummaryRow]) -> dict[str, int]:
    """Count the `ok`, `no_tissue` and `failed` rows, and those `flagged` for DCIS or invasion.

    Superseded results are not counted.
    """
    counts = dict.fromkeys(("ok", "flagged", "no_tissue", "failed"), 0)
    for row in rows:
        if not row.superseded_by:
            counts[row.status] += 1
            counts["flagged"] += row.any_flagged
    return counts


def _format_entry(entry: JournalEntry) -> str:
    return json.dumps(entry.model_dump(exclude_unset=True))
