"""The pages: sign-in, the worklist and the viewer."""

from collections import Counter
from http import HTTPStatus
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import shapely
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, StringConstraints

from gpudcis.errors import InputError
from gpudcis.report.slide_page import CSS_COLORS, format_roi_path, list_excluded_areas
from gpudcis.server.context import Context
from gpudcis.server.exports import encode_csv
from gpudcis.server.open_result import Layer, OpenResult
from gpudcis.server.tiles import TILE_SIDE
from gpudcis.server.worklist import WorklistFilter
from gpudcis.utils.geometry import ceil_divide
from gpudcis.utils.templates import render_template

CASES_PER_PAGE = 50

router = APIRouter()


class LoginRequest(BaseModel):
    """`name` becomes the author of the session's reviews."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    token: str


class WorklistQuery(WorklistFilter):
    """The filter and the page, counted from 1."""

    page: int = 1


def render_page(request: Request, template_name: str, status: int = HTTPStatus.OK, **values: Any) -> HTMLResponse:
    """Render a template of `pages/`. Lone surrogates, from file names that are not UTF-8, are escaped."""
    author = getattr(request.state, "author", None)
    html = render_template(f"server/pages/{template_name}", author=author, colors=CSS_COLORS, **values)
    return HTMLResponse(html.encode("utf-8", "backslashreplace"), status)


@router.get("/health")
def get_health() -> dict[str, str]:
    """Report that the server runs. It needs no token."""
    return {"status": "ok"}


@router.get("/login")
def get_login_page(request: Request) -> Response:
    """Show the sign-in form."""
    return render_page(request, "login.html")


@router.post("/login")
def post_login(context: Context, request: Request, body: LoginRequest) -> Response:
    """Start a session if the token is valid."""
    if not context.authenticator.is_valid_token(body.token.strip()):
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "wrong access token; use the one that `gpudcis serve` printed")
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    context.authenticator.start_session(request, response, body.name)
    return response


@router.post("/logout")
def post_logout(context: Context) -> Response:
    """End the session."""
    response = RedirectResponse("/login", HTTPStatus.SEE_OTHER)
    context.authenticator.end_session(response)
    return response


@router.get("/")
def get_worklist_page(context: Context, request: Request, query: Annotated[WorklistQuery, Query()]) -> Response:
    """Show one page of the cases that have a slide within the filter."""
    cases = context.worklist.list_cases()
    slides = [slide for case in cases for slide in case.slides]
    groups = [(case, [slide for slide in case.slides if slide.matches_filter(query)]) for case in cases]
    groups = [(case, matches) for case, matches in groups if matches]
    page_count = max(1, ceil_divide(len(groups), CASES_PER_PAGE))
    page = min(max(query.page, 1), page_count)
    analysed = [slide.row for slide in slides if slide.row.status == "ok"]
    return render_page(
        request,
        "worklist.html",
        groups=groups[(page - 1) * CASES_PER_PAGE : page * CASES_PER_PAGE],
        query=query,
        filter_query=_encode_filter(query),
        page=page,
        page_count=page_count,
        match_count=sum(len(matches) for _, matches in groups),
        slide_count=len(slides),
        flagged_count=sum(slide.is_flagged for slide in slides),
        unreviewed_count=sum(slide.review.status != "signed_off" for slide in slides),
        unanalysed_count=len(slides) - len(analysed),
        variants=Counter((row.model_digest, row.threshold, row.invasive_threshold) for row in analysed),
        read_analysis_time=context.worklist.read_analysis_time,
    )


@router.get("/reviews.csv")
def export_csv(context: Context) -> Response:
    """Return the reviews of all slides as a CSV download."""
    content = encode_csv(context.store, context.catalog.read_rows().values())
    return Response(
        content, headers={"Content-Disposition": 'attachment; filename="reviews.csv"'}, media_type="text/csv"
    )


@router.get("/slides/{slide_id}")
def get_viewer_page(
    context: Context, request: Request, slide_id: str, selection: Annotated[WorklistFilter, Query()]
) -> Response:
    """Show the viewer, or why the slide has none. The filter applies to the links to other slides."""
    context.catalog.read_rows()
    row = context.catalog.get_row(slide_id)
    values: dict[str, Any] = {"slide_id": slide_id, "row": row, "filter_query": _encode_filter(selection)}
    try:
        result = context.catalog.open_result(slide_id)
        viewer = _describe_viewer(result, slide_id)
    except InputError as error:
        return render_page(request, "unavailable.html", **values, cause=row.error or str(error))
    excluded = list_excluded_areas(result.record)
    return render_page(request, "viewer.html", **values, record=result.record, viewer=viewer, excluded=excluded)


@router.get("/slides/{slide_id}/{direction}")
def redirect_to_neighbor(
    context: Context,
    slide_id: str,
    direction: Literal["next", "previous"],
    selection: Annotated[WorklistFilter, Query()],
) -> Response:
    """Redirect to the next or previous slide within the filter, or to the worklist at its end."""
    slides = [slide for case in context.worklist.list_cases() for slide in case.slides]
    slides = slides if direction == "next" else slides[::-1]
    start = next((index + 1 for index, slide in enumerate(slides) if slide.id == slide_id), len(slides))
    path = next((f"/slides/{slide.id}" for slide in slides[start:] if slide.matches_filter(selection)), "/")
    return RedirectResponse(f"{path}{_encode_filter(selection)}", HTTPStatus.SEE_OTHER)


def _encode_filter(selection: WorklistFilter) -> str:
    """Return the filter as a query string with its `?`; empty for the defaults."""
    query = urlencode(selection.model_dump(include=set(WorklistFilter.model_fields), exclude_defaults=True))
    return query and f"?{query}"


def _describe_viewer(result: OpenResult, slide_id: str) -> dict[str, Any]:
    """Return the configuration of viewer.js."""
    layer: Layer = "slide" if result.get_reader() else "overview"
    result.get_overview()
    return {
        "api": f"/api/slides/{slide_id}/{result.version}",
        "mpp": result.info.mpp,
        "extentUm": result.extent_um,
        "tileSide": TILE_SIDE,
        "layer": layer,
        "grid": result.get_grid(layer).describe_levels(),
        "roi": result.record.roi and format_roi_path(shapely.from_wkt(result.record.roi), result.info),
        "threshold": result.record.threshold,
        "invasiveThreshold": result.record.invasive_threshold,
    }
