"""reviews.sqlite: an append-only log of review events, keyed by the digest of each slide's content."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

import shapely
from pydantic import TypeAdapter

from gpudcis.errors import GpudcisError
from gpudcis.reviews.events import ReviewEvent
from gpudcis.slides.info import SlideInfo

STORE_FILE = "reviews.sqlite"
FORMAT_VERSION = 1
"""Stored as SQLite's `user_version`."""

_APPLICATION_ID = int.from_bytes(b"DCIS")
_LOCK_TIMEOUT_S = 30
_SCHEMA = (
    "CREATE TABLE slides (digest TEXT PRIMARY KEY, info TEXT NOT NULL)",
    """CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        slide_digest TEXT NOT NULL REFERENCES slides,
        kind TEXT NOT NULL,
        author TEXT NOT NULL,
        created_at TEXT NOT NULL,
        outline BLOB,
        label TEXT,
        drawn INTEGER NOT NULL,
        text TEXT,
        result_key TEXT,
        undone_id INTEGER REFERENCES events
    )""",
    "CREATE INDEX events_by_slide ON events (slide_digest, id)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_EVENT_COLUMNS = ("id", "kind", "author", "created_at", "outline", "label", "drawn", "text", "result_key", "undone_id")


class ReviewStoreError(GpudcisError):
    """The review store cannot be read or written."""


class ReviewStore:
    """The reviews of `output_directory`. Safe across threads and processes; the first write creates the file.

    Every method raises `ReviewStoreError` if the file is unreadable, is not a review store or has a newer format.
    """

    def __init__(self, output_directory: Path) -> None:
        self.path = Path(output_directory).absolute() / STORE_FILE

    def append_event(self, slide_digest: str, info: SlideInfo, event: ReviewEvent) -> ReviewEvent:
        """Store `event` for the slide with `slide_digest` and geometry `info`. Returns it, with its id, once synced."""
        with self._open_transaction(write=True) as connection:
            connection.execute("INSERT OR REPLACE INTO slides VALUES (?, ?)", (slide_digest, json.dumps(asdict(info))))
            return _insert_event(connection, slide_digest, event)

    def undo_last_event(self, slide_digest: str, author: str) -> ReviewEvent | None:
        """Cancel the latest event of `author` on the slide that is still in effect, and return it; None if none is."""
        with self._open_transaction(write=True) as connection:
            events = [event for event in _select_events(connection, slide_digest) if event.author == author]
            if not events:
                return None
            _insert_event(connection, slide_digest, ReviewEvent("undo", author, undone_id=events[-1].id))
            return events[-1]

    def read_events(self, slide_digest: str) -> list[ReviewEvent]:
        """Return the slide's events in order, without those that were undone and without the `undo` events."""
        with self._open_transaction(write=False) as connection:
            return _select_events(connection, slide_digest)

    def read_revisions(self) -> dict[str, int]:
        """Return, by slide digest, a number that changes with every event on that slide."""
        with self._open_transaction(write=False) as connection:
            return dict(map(tuple, connection.execute("SELECT slide_digest, max(id) FROM events GROUP BY 1")))

    def read_slides(self) -> dict[str, SlideInfo]:
        """Return the geometry of every slide that has events, by digest."""
        parse_info = TypeAdapter(SlideInfo).validate_json
        with self._open_transaction(write=False) as connection:
            return {digest: parse_info(info) for digest, info in connection.execute("SELECT digest, info FROM slides")}

    @contextmanager
    def _open_transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        # The default rollback journal is kept, because write-ahead logging does not work on network file systems.
        try:
            location = self.path if write or self.path.exists() else ":memory:"
            with closing(sqlite3.connect(location, timeout=_LOCK_TIMEOUT_S, isolation_level=None)) as connection:
                connection.row_factory = sqlite3.Row
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                is_new = not connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()[0]
                if is_new:
                    # A reader of an empty file gets temporary tables, and so takes no write lock.
                    for statement in _SCHEMA if write else _SCHEMA[:2]:
                        connection.execute(statement if write else statement.replace("TABLE", "TEMP TABLE"))
                else:
                    self._check_format(connection)
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise ReviewStoreError(f"{self.path}: cannot {'write' if write else 'read'} reviews: {error}") from error

    def _check_format(self, connection: sqlite3.Connection) -> None:
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise ReviewStoreError(f"{self.path}: is not a gpudcis review store; move it out of the output directory")
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise ReviewStoreError(
                f"{self.path}: format {version} is newer than supported ({FORMAT_VERSION}); upgrade gpudcis"
            )


def _insert_event(connection: sqlite3.Connection, slide_digest: str, event: ReviewEvent) -> ReviewEvent:
    values = vars(event) | {
        "id": None,
        "slide_digest": slide_digest,
        "created_at": event.created_at.isoformat(),
        "outline": shapely.to_wkb(event.outline),
    }
    placeholders = ", ".join(f":{column}" for column in values)
    cursor = connection.execute(f"INSERT INTO events ({', '.join(values)}) VALUES ({placeholders})", values)
    return replace(event, id=cursor.lastrowid or 0)


def _select_events(connection: sqlite3.Connection, slide_digest: str) -> list[ReviewEvent]:
    query = f"SELECT {', '.join(_EVENT_COLUMNS)} FROM events WHERE slide_digest = ? ORDER BY id"
    rows = connection.execute(query, (slide_digest,)).fetchall()
    undone_ids = {row["undone_id"] for row in rows}
    return [_parse_event(row) for row in rows if row["kind"] != "undo" and row["id"] not in undone_ids]


def _parse_event(row: sqlite3.Row) -> ReviewEvent:
    values = dict(row)
    values.update(created_at=datetime.fromisoformat(row["created_at"]), drawn=bool(row["drawn"]))
    values.update(outline=shapely.from_wkb(row["outline"]))
    return ReviewEvent(**values)
