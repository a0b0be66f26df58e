"""The slide-level measures that a pathologist would note, and the record that holds them."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpudcis.report.outlines import RankedRegions
from gpudcis.report.schema import FORMAT_VERSION, ResultRecord
from gpudcis.result import Result


class LesionMeasures(NamedTuple):
    """The measures of a set of regions. A stored field is named by a class prefix and one of these names."""

    regions: int
    mm2: float
    largest_mm: float
    """The greatest width of one region."""
    extent_mm: float
    """The greatest distance between two points of the set."""


def build_record(result: Result, regions: RankedRegions, identity: Mapping[str, Any]) -> ResultRecord:
    """Return the content of result.json for `result`, whose ranked regions are `regions`.

    `identity` holds the fields that `Result` lacks, such as `name` and `patient`.
    """
    measures = compute_measures(result, regions)
    return ResultRecord.model_validate(
        {
            **{
                key: getattr(result, key)
                for key in ResultRecord.model_fields
                if key not in measures and hasattr(result, key)
            },
            **measures,
            "format": FORMAT_VERSION,
            **identity,
            "path": identity.get("source_url") or str(result.path.absolute()),
            "roi": None if result.roi is None else result.roi.wkt,
            "model_digest": result.provenance.get("model_digest"),
        }
    )


def compute_measures(result: Result, regions: RankedRegions) -> dict[str, Any]:
    """Return the slide-level measures of `result`, whose ranked regions are `regions`, by their stored names."""
    measures = {
        "region_count": len(regions),
        "ink_distance_mm": find_min_ink_distance_mm(regions, regions.is_dcis | regions.is_invasive),
        **{
            f"{prefix}_{key}": value
            for prefix, mask in (("flagged", regions.is_dcis), ("invasive", regions.is_invasive))
            for key, value in measure_lesions(regions, mask)._asdict().items()
        },
    }
    excluded_mm2 = None if result.tissue_mm2 is None else round(sum(result.excluded_mm2.values()), 6)
    # On a slide that was not analysed, a count of zero would read as a negative finding.
    return (measures if result.status == "ok" else dict.fromkeys(measures)) | {"excluded_total_mm2": excluded_mm2}


def measure_lesions(regions: RankedRegions, mask: np.ndarray) -> LesionMeasures:
    """Measure the regions selected by the boolean `mask`."""
    return LesionMeasures(
        regions=int(mask.sum()),
        mm2=round(sum((region.area_mm2 for region in compress(regions.regions, mask)), 0.0), 6),
        largest_mm=float(regions.extents_mm[mask].max(initial=0)),
        extent_mm=regions.compute_joint_extent_mm(mask),
    )


def find_min_ink_distance_mm(regions: RankedRegions, mask: np.ndarray) -> float | None:
    """Return the least distance to margin ink among the regions selected by `mask`; None if none has one."""
    distances = (region.ink_distance_mm for region in compress(regions.regions, mask))
    return min((distance for distance in distances if distance is not None), default=None)
