"""The regions as outlines for slide viewers, as a table, and as features."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from gpudcis.annotations import Annotation
from gpudcis.annotations.formats import asap, imagescope, qupath
from gpudcis.report.outlines import RankedRegions
from gpudcis.result import Region, Result
from gpudcis.slides.info import SlideInfo
from gpudcis.utils.tables import write_table

GEOJSON_FILE, TABLE_FILE, FEATURES_FILE = "regions.geojson", "regions.csv", "features.parquet"

_OPTIONAL_FILES = {"asap": "regions.asap.xml", "imagescope": "regions.imagescope.xml", "dicom": "regions.dcm"}
_MEASUREMENT_NAMES = {
    "score": "DCIS score",
    "invasive_score": "Invasive score",
    "area_mm2": "Area mm2",
    "ink_distance_mm": "Ink distance mm",
}
"""The GeoJSON measurement that stores each field of `Region`."""
_FINDINGS = {
    (True, True): "flagged as DCIS and invasive",
    (True, False): "flagged as DCIS",
    (False, True): "flagged as invasive",
    (False, False): "not flagged",
}
_UNUSUAL_NAME = "Unusual"
_POSITION_COLUMNS = ("x", "y", "x_min", "y_min", "x_max", "y_max")
TABLE_COLUMNS = (
    "rank",
    "class",
    "score",
    "invasive_score",
    "area_mm2",
    "extent_mm",
    "ink_distance_mm",
    *_POSITION_COLUMNS,
    "finding",
    "unusual",
)


def write_outlines(
    directory: Path, slide_path: Path, info: SlideInfo, regions: RankedRegions, formats: Collection[str]
) -> None:
    """Write regions.geojson, and the file of each annotation format in `formats`, to `directory`."""
    annotations = [
        Annotation(
            region.outline,
            class_name,
            {**_get_measurements(region), "Rank": rank, "Flagged": int(class_name != "Benign")},
            title=_get_title(region, class_name),
        )
        for rank, (region, class_name) in enumerate(zip(regions.regions, regions.class_names, strict=True), start=1)
    ]
    qupath.write_annotations(directory / GEOJSON_FILE, annotations, info)
    # An existing file is rewritten too, since it would otherwise keep the classes of another threshold.
    paths = {key: directory / name for key, name in _OPTIONAL_FILES.items()}
    paths = {key: path for key, path in paths.items() if key in formats or path.exists()}
    if "asap" in paths:
        asap.write_annotations(paths["asap"], annotations, info)
    if "imagescope" in paths:
        imagescope.write_annotations(paths["imagescope"], annotations, info)
    if "dicom" in paths and info.format.lower() == "dicom":
        from gpudcis.annotations.formats import dicom  # highdicom is slow to import.

        dicom.write_annotations(paths["dicom"], annotations, info, slide_path)


def _get_title(region: Region, class_name: str) -> str | None:
    """The class `Benign` only means that a region is under both thresholds, so viewers are told to say that."""
    return f"{'Unusual' if region.unusual else 'Not flagged'} ({region.score:.2f})" if class_name == "Benign" else None


def _get_measurements(region: Region) -> dict[str, float]:
    values = {name: getattr(region, field) for field, name in _MEASUREMENT_NAMES.items()}
    values[_UNUSUAL_NAME] = region.unusual or None
    return {name: float(value) for name, value in values.items() if value is not None}


def read_regions(directory: Path, info: SlideInfo) -> list[Region]:
    """Read the regions from regions.geojson in `directory`."""
    regions = []
    for annotation in qupath.parse_annotations((directory / GEOJSON_FILE).read_bytes(), info):
        values = annotation.measurements
        fields = {field: values[name] for field, name in _MEASUREMENT_NAMES.items() if name in values}
        regions.append(Region(annotation.outline, **fields, unusual=bool(values.get(_UNUSUAL_NAME))))
    return regions


def write_region_table(directory: Path, regions: RankedRegions) -> None:
    """Write regions.csv to `directory`."""
    write_table(directory / TABLE_FILE, TABLE_COLUMNS, build_region_rows(regions))


def build_region_rows(regions: RankedRegions) -> list[dict[str, Any]]:
    """Return the rows of regions.csv."""
    interior_points = shapely.get_coordinates(shapely.point_on_surface(regions.outlines))
    positions = np.hstack([interior_points, shapely.bounds(regions.outlines).reshape(-1, 4)]).round(1).tolist()
    return [
        {
            "rank": index + 1,
            "class": regions.class_names[index],
            "finding": _FINDINGS[bool(regions.is_dcis[index]), bool(regions.is_invasive[index])],
            "unusual": region.unusual,
            "extent_mm": float(regions.extents_mm[index]),
            **{field: getattr(region, field) for field in _MEASUREMENT_NAMES},
            **dict(zip(_POSITION_COLUMNS, positions[index], strict=True)),
        }
        for index, region in enumerate(regions.regions)
    ]


def write_features(directory: Path, result: Result) -> None:
    """Write features.parquet to `directory`."""
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table({"rank": np.arange(1, len(result.regions) + 1), **result.features})
    with (directory / FEATURES_FILE).open("wb") as file:
        pyarrow.parquet.write_table(table, file, use_dictionary=False, write_statistics=False)


def read_features(directory: Path) -> dict[str, np.ndarray]:
    """Read the columns of features.parquet in `directory`; empty if there is no such file."""
    if not (directory / FEATURES_FILE).exists():
        return {}
    import pyarrow.parquet

    with (directory / FEATURES_FILE).open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
    return {name: table[name].to_numpy() for name in table.column_names if name != "rank"}
