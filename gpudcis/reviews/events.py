"""One action of a reviewer on one slide."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from shapely import MultiPolygon, Polygon

type DecisionLabel = Literal["dcis", "invasive", "benign", "artefact"]
type EventKind = Literal["decision", "comment", "sign_off", "reopen", "undo"]

LABEL_TITLES: dict[DecisionLabel, str] = {
    "dcis": "DCIS",
    "invasive": "Invasive",
    "benign": "Benign",
    "artefact": "Artefact",
}


@dataclass(frozen=True)
class ReviewEvent:
    """A row of the `events` table. Events are appended and never changed."""

    kind: EventKind
    author: str
    outline: Polygon | MultiPolygon | None = None
    """In level-0 pixels of the uncropped slide. Required for a decision; a comment without one is on the slide."""
    label: DecisionLabel | None = None
    """A decision without a label withdraws the earlier decisions on its outline."""
    drawn: bool = False
    """Whether a reviewer drew `outline`; otherwise it is a region of the model."""
    text: str | None = None
    """The comment."""
    result_key: str | None = None
    """The digest of the model whose regions the reviewer saw, followed after a space by its settings."""
    undone_id: int | None = None
    """The event that an `undo` cancels."""
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: int = 0
    """Assigned by the store, in ascending order."""

    @property
    def model_key(self) -> str:
        """The part of `result_key` that identifies the model, and so the outlines."""
        return (self.result_key or "").partition(" ")[0]
