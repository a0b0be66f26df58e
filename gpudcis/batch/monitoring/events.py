"""Structured log events, emitted through the `gpudcis.events` logger."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from gpudcis.batch.jobs import Specimen
from gpudcis.report import SummaryRow

_LOGGER = logging.getLogger("gpudcis.events")
_LOGGER.setLevel(logging.INFO)
_LOGGER.addHandler(logging.NullHandler())


def log_event(
    event: str, message: str, *, level: int = logging.INFO, row: SummaryRow | None = None, **fields: Any
) -> None:
    """Log `message` under the name `event`, with JSON-serialisable `fields` and the columns of `row`."""
    message = message.encode(errors="backslashreplace").decode()  # A file name may not be valid UTF-8.
    _LOGGER.log(level, "%s", message, extra={"event": event, "row": row, "fields": fields})


@contextmanager
def attach_handler(handler: logging.Handler) -> Iterator[None]:
    """Send events to `handler` within the block. Each record has the attributes `event`, `row` and `fields`."""
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)


class JsonLinesHandler(logging.StreamHandler):
    """Writes each event to standard error as one line of JSON."""

    def format(self, record: Any) -> str:
        """Return the event as JSON, starting with `time`, `level`, `event` and `message`, without the specimen."""
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "event": record.event,
                "message": record.getMessage(),
                **record.fields,
                **(record.row.model_dump(exclude_unset=True, exclude=set(Specimen._fields)) if record.row else {}),
            }
        )

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the event: the log may be on the disk that is full."""
