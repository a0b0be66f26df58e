"""The viewer's API for one version of one slide. Coordinates are level-0 pixels of the uncropped slide."""

from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

import numpy as np
import shapely
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator
from pydantic_core import to_json
from shapely import Geometry

from gpudcis.annotations.annotation import AnnotationFormatError
from gpudcis.annotations.geometry import MAX_COORDINATE, build_polygon, get_polygons
from gpudcis.report.slide_page import REPORT_FILE
from gpudcis.reviews import DecisionLabel, ReviewEvent, SlideReview, replay_events
from gpudcis.server.context import Context, ServerContext
from gpudcis.server.evidence import Evidence, EvidenceMeter, compute_median_evidence, load_bundled_network
from gpudcis.server.exports import build_geojson
from gpudcis.server.findings import get_model_measures, summarise_review
from gpudcis.server.open_result import Layer, OpenResult, ResultChangedError
from gpudcis.utils.templates import render_template

MAX_DRAWN_POINTS = 5000
MAX_COMMENT_LENGTH = 4000
MAX_REFERENCE_REGIONS = 9

router = APIRouter(prefix="/api/slides/{slide_id}/{version}")

type Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]


class Target(BaseModel):
    """At most one of a region of the model and a decision in effect."""

    model_config = ConfigDict(extra="forbid")

    rank: int | None = None
    decision_id: int | None = None


class EventRequest(Target):
    """A reviewer's action. `points` outlines a drawn lesion."""

    kind: Literal["decision", "comment", "sign_off", "reopen"]
    points: Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=3, max_length=MAX_DRAWN_POINTS)] | None = (
        None
    )
    label: DecisionLabel | None = None
    text: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_COMMENT_LENGTH)] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        target_count = sum(value is not None for value in (self.rank, self.decision_id, self.points))
        if target_count not in {"decision": (1,), "comment": (0, 1)}.get(self.kind, (0,)):
            raise ValueError(f"a {self.kind} cannot have {target_count} of `rank`, `decision_id` and `points`")
        if (self.kind == "comment") != bool(self.text) or (self.label and self.kind != "decision"):
            raise ValueError("`text` is required for a comment and only there; `label` is only for a decision")
        return self


def _open_result(context: Context, slide_id: str, version: str) -> OpenResult:
    result = context.catalog.open_result(slide_id)
    if result.version != version:
        raise ResultChangedError
    return result


CurrentResult = Annotated[OpenResult, Depends(_open_result)]


@router.get("/tiles/{layer}/{level}/{column}/{row}")
def get_tile(result: CurrentResult, layer: Layer, level: int, column: int, row: int) -> Response:
    """Return one tile of `layer`."""
    tile = result.encode_tile(layer, level, column, row)
    if tile is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, "no such tile")
    # `no-store` stays in effect: patient data is not written to the browser's disk cache.
    return Response(tile, media_type="image/png" if layer == "tissue" else "image/jpeg")


@router.get("/tiles/{layer}")
def get_tile_grid(result: CurrentResult, layer: Layer) -> dict[str, float]:
    """Return the size and levels of `layer`."""
    return result.get_grid(layer).describe_levels()


@router.get("/regions")
def get_regions(result: CurrentResult) -> Response:
    """Return the model's regions by rank, and the `order` in which to review them."""
    return Response(result.get_cached("regions.json", lambda: _encode_regions(result)), media_type="application/json")


@router.get("/review")
def get_review(context: Context, result: CurrentResult, slide_id: str) -> Response:
    """Return the decisions and comments in effect, and the measures that follow from them."""
    return _respond_with_review(context, result, slide_id)


@router.post("/events")
def post_event(
    context: Context, result: CurrentResult, slide_id: str, request: Request, body: EventRequest
) -> Response:
    """Store an event by the signed-in reviewer, and return the review as `get_review` does."""
    if body.points:
        outline, is_drawn = _build_drawn_outline(result, body.points), True
    else:
        outline, is_drawn = _find_target(context, result, body)
    event = ReviewEvent(body.kind, request.state.author, outline, body.label, is_drawn, body.text, result.result_key)
    event = context.store.append_event(result.slide_digest, result.info, event)
    return _respond_with_review(context, result, slide_id, event=_describe_event(event))


@router.post("/undo")
def post_undo(context: Context, result: CurrentResult, slide_id: str, request: Request) -> Response:
    """Cancel the signed-in reviewer's latest event on this slide, and return the review with that `event`."""
    event = context.store.undo_last_event(result.slide_digest, request.state.author)
    return _respond_with_review(context, result, slide_id, event=event and _describe_event(event))


@router.get("/evidence")
def get_evidence(context: Context, result: CurrentResult, target: Annotated[Target, Query()]) -> dict[str, Any]:
    """Return the measures of `target` and of the slide's benign epithelium; null where they cannot be taken."""
    outline, _ = _find_target(context, result, target)
    if outline is None:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "give `rank` or `decision_id`")
    regions = result.get_regions()
    decided = _read_review(context, result).match_regions(regions.outlines)
    is_benign = ~(regions.is_dcis | regions.is_invasive | regions.is_unusual)
    for index, decision in decided.items():
        is_benign[index] = decision.label == "benign"
    # The lower-scored half leaves out lesions that only just missed the threshold; large regions have more nuclei.
    indices = np.flatnonzero(is_benign)
    indices = indices[-max(MAX_REFERENCE_REGIONS, len(indices) // 2) :]
    indices = indices[np.argsort(-shapely.area(regions.outlines[indices]), kind="stable")[:MAX_REFERENCE_REGIONS]]
    samples = [_measure_evidence(result, regions.outlines[index]) for index in indices]
    reference = compute_median_evidence([sample for sample in samples if sample])
    return {"region": _measure_evidence(result, outline), "benign": reference, "benign_region_count": len(indices)}


@router.get("/reviews.geojson")
def export_geojson(context: Context, result: CurrentResult) -> Response:
    """Return the decisions as a GeoJSON download."""
    geojson = build_geojson(_read_review(context, result), result.info)
    headers = {"Content-Disposition": 'attachment; filename="reviews.geojson"'}
    return JSONResponse(geojson, headers=headers, media_type="application/geo+json")


@router.get("/report.html")
def export_report(result: CurrentResult) -> Response:
    """Return the static report as a download, so that it never runs with this server's origin."""
    return FileResponse(result.get_file(REPORT_FILE), filename=REPORT_FILE)


def _read_review(context: ServerContext, result: OpenResult) -> SlideReview:
    return replay_events(context.store.read_events(result.slide_digest))


def _respond_with_review(context: ServerContext, result: OpenResult, slide_id: str, **fields: Any) -> Response:
    review, outlines = _read_review(context, result), result.get_regions().outlines
    summary = summarise_review(result, review)
    case = next(
        (case for case in context.worklist.list_cases() if slide_id in (slide.id for slide in case.slides)), None
    )
    model_measures = get_model_measures(context.catalog.get_row(slide_id))
    content = {
        "status": summary.status,
        "sign_off": review.sign_off and _describe_event(review.sign_off),
        "undecided_count": summary.undecided_count,
        "decisions": [{**vars(decision), "outline": _list_rings(decision.outline)} for decision in review.decisions],
        "decision_by_rank": {index + 1: decision.id for index, decision in review.match_regions(outlines).items()},
        "comments": [_describe_event(comment) for comment in review.comments],
        "measures_html": render_template(
            "server/pages/measures.html", model=model_measures, reviewed=summary.measures, case=case
        ),
    }
    return Response(to_json(content | fields), media_type="application/json")


def _describe_event(event: ReviewEvent) -> dict[str, Any]:
    """Return `event` with its outline reduced to a point inside it."""
    point = event.outline.point_on_surface().coords[0] if event.outline else None
    return {**{key: value for key, value in vars(event).items() if key != "outline"}, "point": point}


def _find_target(context: ServerContext, result: OpenResult, target: Target) -> tuple[Geometry | None, bool]:
    """Return the outline that `target` names, and whether a reviewer drew it."""
    if target.rank is not None:
        outlines = result.get_regions().outlines
        if not 1 <= target.rank <= len(outlines):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"no region {target.rank}: the slide has {len(outlines)}")
        return outlines[target.rank - 1], False
    if target.decision_id is None:
        return None, False
    for decision in _read_review(context, result).decisions:
        if decision.id == target.decision_id:
            return decision.outline, decision.drawn
    raise HTTPException(HTTPStatus.NOT_FOUND, "that decision has since been replaced; select the lesion again")


def _build_drawn_outline(result: OpenResult, points: list[tuple[float, float]]) -> Geometry:
    try:
        outline = build_polygon(np.round(points, 2))
    except AnnotationFormatError as error:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from error
    polygons = get_polygons(outline.intersection(shapely.box(0, 0, result.info.width, result.info.height)))
    if not polygons:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "the outline encloses no part of the slide; draw it again")
    return shapely.union_all(polygons)


def _measure_evidence(result: OpenResult, outline: Geometry) -> Evidence | None:
    if (reader := result.get_reader()) is None:
        return None

    def measure_outline() -> Evidence | None:
        meter = EvidenceMeter(
            reader, result.get_overview().image, result.get_tissue_map().image, load_bundled_network()
        )
        return meter.measure_outline(outline)

    return result.get_cached(f"evidence {hash(outline)}", measure_outline)


def _encode_regions(result: OpenResult) -> bytes:
    regions = result.get_regions()
    rings, region_indices = shapely.get_parts(shapely.boundary(regions.outlines), return_index=True)
    rings = shapely.simplify(rings, np.minimum(1, shapely.length(rings) / 100), preserve_topology=False)
    items = [
        {**vars(region), "outline": [], "dcis": is_dcis, "invasive": is_invasive, "extent_mm": extent_mm}
        for region, is_dcis, is_invasive, extent_mm in zip(
            regions.regions,
            regions.is_dcis.tolist(),
            regions.is_invasive.tolist(),
            regions.extents_mm.tolist(),
            strict=True,
        )
    ]
    coordinates = shapely.get_coordinates(rings).round().astype(int).ravel()
    ends = 2 * shapely.get_num_points(rings).cumsum()
    for index, ring in zip(region_indices, np.split(coordinates, ends)[:-1], strict=True):
        items[index]["outline"].append(ring.tolist())
    return to_json({"regions": items, "order": regions.sort_flagged_first()})


def _list_rings(outline: Geometry) -> list[list[float]]:
    """Return each ring as a flat list of x and y."""
    rings = shapely.get_parts(outline.boundary)
    return [shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in rings]
