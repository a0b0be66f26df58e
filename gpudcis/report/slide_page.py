"""report.html. Its size is bounded for any slide; regions.csv and regions.geojson hold every region."""

import json
from base64 import b64encode
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations.annotation import get_class_color
from gpudcis.report.crops import Crop
from gpudcis.report.images import TISSUE_COLORS, encode_tissue_png, resize_image
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.schema import ResultRecord
from gpudcis.report.slide_reader import get_extent_um
from gpudcis.result import DisplayClass
from gpudcis.slides.info import SlideInfo
from gpudcis.utils.templates import write_page

REPORT_FILE = "report.html"
_MAX_LISTED_REGIONS = 100
_MAX_DRAWN_REGIONS = 10_000
_MAX_DRAWN_POINTS = 150_000
_MAX_CARD_POINTS = 3_000
_MAX_MAP_SIDE = 2048
CAUSE_TITLES = {
    "ink": "Pen or margin ink",
    "unread": "Unread tiles",
    "out_of_focus": "Out of focus",
    "debris": "Debris",
    "cautery": "Cautery or crush",
    "fold": "Folds",
}
CSS_COLORS = {
    **{name.lower(): get_class_color(name) for name in ("DCIS", "Invasive", "Benign")},
    **{value.name.lower(): color for value, color in TISSUE_COLORS.items()},
}


def write_slide_page(
    directory: Path, record: ResultRecord, regions: RankedRegions, crops: dict[int, Crop], viewer: dict[str, Any] | None
) -> None:
    """Write report.html to `directory`. `crops` is keyed by region index, and `viewer` is from `build_viewer`."""
    order = regions.sort_flagged_first()
    write_page(
        directory / REPORT_FILE,
        "report/pages/report.html",
        result=record,
        colors=CSS_COLORS,
        viewer=viewer,
        unusual_count=int(regions.is_unusual.sum()),
        worklist_url="../" * (record.name.count("/") + 1) + "index.html",
        excluded=list_excluded_areas(record),
        cards=[_build_card(regions, index, crops[index]) for index in order if index in crops],
        table_rows=[_build_table_row(regions, index) for index in order[:_MAX_LISTED_REGIONS]],
        settings=json.dumps(record.provenance.get("settings"), indent=2),
    )


def list_excluded_areas(record: ResultRecord) -> list[tuple[str, float]]:
    """Return the title and the area in mm² of each cause that excluded some tissue."""
    return [
        (CAUSE_TITLES.get(cause) or cause.replace("_", " ").capitalize(), area_mm2)
        for cause, area_mm2 in record.excluded_mm2.items()
        if area_mm2 > 0
    ]


def build_viewer(
    info: SlideInfo, tissue: np.ndarray, overview_jpeg: bytes, regions: RankedRegions, roi: Geometry | None
) -> dict[str, Any]:
    """Return the template values of the pan-and-zoom view: its encoded images, and the `data` for viewer.js."""
    tissue = resize_image(tissue, min(_MAX_MAP_SIDE, max(tissue.shape)), cv2.INTER_NEAREST_EXACT)
    excluded = tissue == DisplayClass.EXCLUDED
    indices = regions.sort_flagged_first()[:_MAX_DRAWN_REGIONS]
    rings, ring_regions = regions.get_rings_um(indices)
    rings = _simplify_rings(rings, _MAX_DRAWN_POINTS)
    drawn = [regions.regions[index] for index in indices]
    return {
        "overview": overview_jpeg,
        "tissue": encode_tissue_png(tissue),
        "excluded": excluded.any() and encode_tissue_png(excluded.view(np.uint8), b"\x00\xff"),
        "data": {
            "size": get_extent_um(info).tolist(),
            "roi": None if roi is None else format_roi_path(roi, info),
            "rank": [index + 1 for index in indices],
            "dcis": regions.is_dcis[indices].astype(int).tolist(),
            "invasive": regions.is_invasive[indices].astype(int).tolist(),
            "unusual": regions.is_unusual[indices].astype(int).tolist(),
            "values": [[f"{each.score:.3f}", f"{each.invasive_score:.3f}", f"{each.area_mm2:.3g}"] for each in drawn],
            "bounds": regions.bounds_um[indices].round().astype(int).tolist(),
            "ringRegions": ring_regions.tolist(),
            "ringLengths": shapely.get_num_points(rings).tolist(),
            "points": b64encode(shapely.get_coordinates(rings).astype("<f4").tobytes()).decode(),
        },
    }


def _build_table_row(regions: RankedRegions, index: int) -> dict[str, Any]:
    return {
        "rank": index + 1,
        "region": regions.regions[index],
        "dcis": regions.is_dcis[index],
        "invasive": regions.is_invasive[index],
        "extent_mm": regions.extents_mm[index],
    }


def _build_card(regions: RankedRegions, index: int, crop: Crop) -> dict[str, Any]:
    rings = _simplify_rings(regions.get_rings_um([index])[0], _MAX_CARD_POINTS)
    return {**_build_table_row(regions, index), "crop": crop, "path": _format_path(rings)}


def format_roi_path(roi: Geometry, info: SlideInfo) -> str:
    """Return the outline of `roi`, which is in level-0 pixels, as SVG path data in µm."""
    rings = shapely.get_parts(shapely.transform(roi.boundary, lambda points: points * info.mpp))
    return _format_path(_simplify_rings(rings, _MAX_CARD_POINTS))


def _format_path(rings: np.ndarray) -> str:
    return "".join("M" + " ".join(map(str, shapely.get_coordinates(ring).round(1).ravel().tolist())) for ring in rings)


def _simplify_rings(rings: np.ndarray, max_points: int) -> np.ndarray:
    """Simplify `rings` to about `max_points` in total, keeping a few points in each."""
    max_tolerance_um = shapely.length(rings) / 50  # so that no ring collapses
    for tolerance_um in (1, 3, 9, 27, 81):
        if shapely.get_num_points(rings).sum() <= max_points:
            break
        rings = shapely.simplify(rings, np.minimum(tolerance_um, max_tolerance_um), preserve_topology=False)
    return rings
