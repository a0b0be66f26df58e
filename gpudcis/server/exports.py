"""Reviews as GeoJSON for QuPath and as a CSV table."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import shapely
from shapely import Geometry

from gpudcis.annotations.annotation import get_class_color
from gpudcis.annotations.geometry import snap_to_grid, translate_outline
from gpudcis.report import SummaryRow
from gpudcis.reviews import ReviewStore, SlideReview, replay_events
from gpudcis.reviews.events import LABEL_TITLES
from gpudcis.slides.info import SlideInfo
from gpudcis.utils.tables import write_table

_SLIDE_COLUMNS = ("slide", "patient", "case", "block")
_POSITION_COLUMNS = ("area_mm2", "x", "y", "x_min", "y_min", "x_max", "y_max")
_COLUMNS = (
    *(*_SLIDE_COLUMNS, "slide_digest", "kind", "label", "drawn", "in_effect", "author", "created_at", "text"),
    *_POSITION_COLUMNS,
)


def build_geojson(review: SlideReview, info: SlideInfo) -> dict[str, Any]:
    """Return the decisions in effect as QuPath annotations that do not overlap, in QuPath's coordinate frame."""
    features = []
    for decision, outline in zip(review.decisions, review.compute_exclusive_outlines(), strict=True):
        polygons = snap_to_grid(translate_outline(outline, -info.bounds_origin[0], -info.bounds_origin[1]))
        if not polygons:
            continue
        name = LABEL_TITLES[decision.label]
        metadata = {
            "author": decision.author,
            "created_at": decision.created_at.isoformat(timespec="seconds"),
            "source": "drawn" if decision.drawn else "model",
            "comments": "\n".join(
                f"{comment.author}: {comment.text}"
                for comment in review.comments
                if comment.outline and comment.outline.point_on_surface().within(decision.outline)
            ),
        }
        classification = {"name": name, "color": get_class_color(name)}
        features.append(
            {
                "type": "Feature",
                "geometry": (polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)).__geo_interface__,
                "properties": {"objectType": "annotation", "classification": classification, "metadata": metadata},
            }
        )
    return {"type": "FeatureCollection", "features": features}


def encode_csv(store: ReviewStore, rows: Iterable[SummaryRow]) -> bytes:
    """Return a table of every event in `store` that was not undone. `rows` name the slides that still have results."""
    with tempfile.TemporaryDirectory() as directory:
        write_table(path := Path(directory) / "reviews.csv", _COLUMNS, _iterate_table_rows(store, rows))
        return path.read_bytes()


def _iterate_table_rows(store: ReviewStore, rows: Iterable[SummaryRow]) -> Iterator[dict[str, object]]:
    rows_by_digest = {row.slide_digest: row for row in rows}
    for digest, info in store.read_slides().items():
        events = store.read_events(digest)
        review = replay_events(events)
        effective_ids = {item.id for item in (*review.decisions, *review.comments, review.sign_off) if item}
        for event in events:
            yield {
                **{column: getattr(rows_by_digest.get(digest), column, None) for column in _SLIDE_COLUMNS},
                **vars(event),
                **(_locate_outline(event.outline, info) if event.outline else {}),
                "slide_digest": digest,
                "in_effect": event.id in effective_ids,
                "created_at": event.created_at.isoformat(timespec="seconds"),
            }


def _locate_outline(outline: Geometry, info: SlideInfo) -> dict[str, float]:
    point, area_mm2 = outline.point_on_surface(), outline.area * info.mpp[0] * info.mpp[1] / 1e6
    values = [round(area_mm2, 6), *(round(value, 1) for value in (point.x, point.y, *outline.bounds))]
    return dict(zip(_POSITION_COLUMNS, values, strict=True))
