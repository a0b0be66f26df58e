"""The current review of a slide, replayed from its events, and its relation to the regions of any model."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import shapely
from shapely import Geometry

from gpudcis.reviews.events import DecisionLabel, ReviewEvent

MIN_MATCH_IOU = 0.5
"""Two outlines with this intersection over union are the same lesion."""
MIN_COVERED_FRACTION = 0.7
"""A decision on a larger outline applies to a region of which it covers this much."""


@dataclass(frozen=True)
class Decision:
    """A label that is in effect on an outline."""

    outline: Geometry
    """A polygon or multipolygon in level-0 pixels of the uncropped slide."""
    label: DecisionLabel
    drawn: bool
    """Whether a reviewer drew the outline; otherwise it is a region of the model that was reviewed."""
    author: str
    created_at: datetime
    id: int
    """That of its event."""
    overruled: tuple[tuple[str, DecisionLabel], ...] = ()
    """The other authors whose own latest label on this lesion differs, each with that label."""


@dataclass(frozen=True)
class SlideReview:
    """What is in effect on one slide."""

    decisions: list[Decision]
    comments: list[ReviewEvent]
    sign_off: ReviewEvent | None
    """None unless the slide was signed off after its last decision."""

    def compute_exclusive_outlines(self) -> list[Geometry]:
        """Return each decision's outline minus the smaller ones that overlap it, so that no point has two labels."""
        outlines = np.array([decision.outline for decision in self.decisions], dtype=object)
        size_ranks = np.argsort(np.argsort(shapely.area(outlines), kind="stable"))
        exclusive = list(outlines)
        for index, other in shapely.STRtree(outlines).query(outlines, "intersects").T:
            if size_ranks[other] < size_ranks[index]:
                exclusive[index] = exclusive[index].difference(outlines[other])
        return exclusive

    def match_regions(self, region_outlines: np.ndarray) -> dict[int, Decision]:
        """Return the decision that applies to each of `region_outlines` that has one, by index.

        That is the latest decision on the same lesion or, failing that, the smallest one that covers the region.
        A decision on one of the regions does not extend to others inside it, such as a duct in an invasive area.
        """
        outlines = np.array([decision.outline for decision in self.decisions], dtype=object)
        decision_indices, region_indices = shapely.STRtree(region_outlines).query(outlines, "intersects")
        ious, covered = _measure_overlaps(outlines[decision_indices], region_outlines[region_indices])
        matched = [index for index in decision_indices[ious >= MIN_MATCH_IOU] if not self.decisions[index].drawn]
        covering = np.flatnonzero((covered >= MIN_COVERED_FRACTION) & ~np.isin(decision_indices, matched))
        by_descending_area = covering[np.argsort(-shapely.area(outlines[decision_indices[covering]]))]
        pairs = [*by_descending_area, *np.flatnonzero(ious >= MIN_MATCH_IOU)]
        return {int(region_indices[pair]): self.decisions[decision_indices[pair]] for pair in pairs}


def replay_events(events: Sequence[ReviewEvent]) -> SlideReview:
    """Return the review that `events`, in order and without undone ones, add up to."""
    decision_events = [event for event in events if event.kind == "decision"]
    outlines = np.array([event.outline for event in decision_events], dtype=object)
    tree = shapely.STRtree(outlines)
    labels_by_author: dict[int, dict[str, DecisionLabel]] = {}  # by the index of each decision in effect
    for index, event in enumerate(decision_events):
        earlier = [int(other) for other in sorted(tree.query(event.outline)) if other in labels_by_author]
        ious, covered = _measure_overlaps(outlines[index], outlines[earlier])
        labels: dict[str, DecisionLabel] = {}
        for other, iou, fraction in zip(earlier, ious, covered, strict=True):
            # A region of a new model can join several of an earlier model. A drawing is replaced only by its like.
            previous = decision_events[other]
            can_absorb = previous.model_key != event.model_key and not (event.drawn or previous.drawn)
            if iou >= MIN_MATCH_IOU or (can_absorb and fraction >= MIN_COVERED_FRACTION):
                labels |= labels_by_author.pop(other)
        if event.label:
            labels_by_author[index] = labels | {event.author: event.label}
    last_change = next((event for event in reversed(events) if event.kind != "comment"), None)
    return SlideReview(
        decisions=[_build_decision(decision_events[index], labels) for index, labels in labels_by_author.items()],
        comments=[event for event in events if event.kind == "comment"],
        sign_off=last_change if last_change and last_change.kind == "sign_off" else None,
    )


def _build_decision(event: ReviewEvent, labels_by_author: dict[str, DecisionLabel]) -> Decision:
    label = labels_by_author[event.author]
    overruled = tuple((author, other) for author, other in labels_by_author.items() if other != label)
    return Decision(event.outline, label, event.drawn, event.author, event.created_at, event.id, overruled)


def _measure_overlaps(outlines: np.ndarray | Geometry, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's intersection over union, and the fraction of `others` that `outlines` cover."""
    shared = shapely.area(shapely.intersection(outlines, others))
    return shared / (shapely.area(outlines) + shapely.area(others) - shared), shared / shapely.area(others)
