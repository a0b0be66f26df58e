"""The implementation of `Result`'s exports and views, which need the report package and optional heavy libraries."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import shapely

from gpudcis.annotations.annotation import get_class_color
from gpudcis.config.output import OutputSettings
from gpudcis.errors import InputError
from gpudcis.report import images, measures, region_files
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.result_directory import write_result
from gpudcis.result import Result
from gpudcis.utils.templates import render_template

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_NOTEBOOK_ROW_COUNT = 5
_NOTEBOOK_IMAGE_SIDE = 1000


def compute_measures(result: Result) -> dict[str, Any]:
    """Return the slide-level measures of result.json, by name."""
    return measures.compute_measures(result, RankedRegions(result))


def save_result(result: Result, directory: Path, settings: OutputSettings | None, patient: str | None) -> Path:
    """Implement `Result.save`."""
    try:
        if directory.exists() and any(directory.iterdir()):
            raise InputError(f"{directory}: is not empty; save the result to a new directory")
        settings = settings or OutputSettings(formats=("parquet",))
        write_result(result, directory, settings, name=result.path.name, patient=patient, source_url=result.url)
    except OSError as error:
        raise InputError(f"{directory}: cannot save the result: {error.strerror}") from error
    return directory


def build_dataframe(result: Result) -> "pandas.DataFrame":
    """Implement `Result.to_dataframe`."""
    import pandas

    _check_analysed(result)
    regions = RankedRegions(result)
    table = pandas.DataFrame(region_files.build_region_rows(regions), columns=list(region_files.TABLE_COLUMNS))
    table = table.astype({"ink_distance_mm": float}).assign(outline=regions.outlines)
    table = pandas.concat([table, pandas.DataFrame(result.features)], axis=1)
    table.attrs.update(slide=result.url or str(result.path), roi_mm2=result.roi_mm2)
    return table


def build_feature_collection(result: Result) -> dict[str, Any]:
    """Implement `Result.__geo_interface__`."""
    _check_analysed(result)
    regions = RankedRegions(result)
    features = [
        {"type": "Feature", "geometry": outline.__geo_interface__, "properties": row}
        for outline, row in zip(regions.outlines, region_files.build_region_rows(regions), strict=True)
    ]
    return {"type": "FeatureCollection", "features": features, "roi": result.roi and result.roi.__geo_interface__}


def plot_result(result: Result, axes: "Axes | None") -> "Axes":
    """Implement `Result.plot`."""
    from matplotlib.collections import LineCollection

    if result.pictures is None or result.slide is None:
        raise InputError(f"{result.path}: the result has no image to plot: {result.error or 'load it with pictures'}")
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(figsize=(9, 7), layout="constrained")[1]
    axes.imshow(result.pictures.overview, extent=(0, result.slide.width, result.slide.height, 0))
    regions = RankedRegions(result)
    layers = [
        ("Not flagged", "Benign", regions.outlines[~(regions.is_dcis | regions.is_invasive)], 0.7),
        ("Invasive", "Invasive", regions.outlines[regions.is_invasive], 3.0),
        ("DCIS", "DCIS", regions.outlines[regions.is_dcis], 2.0),
        ("Region of interest", "", np.array([result.roi] if result.roi else [], object), 1.5),
    ]
    for label, class_name, outlines, width in layers:
        if rings := [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(outlines))]:
            colour = np.divide([get_class_color(class_name)], 255)
            axes.add_collection(LineCollection(rings, colors=colour, linewidths=width, label=label), autolim=False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(f"{result.path.name}: {describe_outcome(result)}", parse_math=False)
    axes.set(xlabel="x (level-0 pixels)", ylabel="y (level-0 pixels)")
    return axes


def render_notebook_view(result: Result) -> str:
    """Implement `Result._repr_html_`."""
    regions, image = RankedRegions(result), None
    if result.pictures and result.slide:
        overview = images.resize_image(result.pictures.overview, _NOTEBOOK_IMAGE_SIDE, cv2.INTER_AREA)
        image = images.draw_overlay(overview, result.slide, regions)
    rows = region_files.build_region_rows(regions)
    return render_template(
        "api/notebook.html",
        result=result,
        outcome=describe_outcome(result),
        measures=measures.compute_measures(result, regions),
        rows=[rows[index] for index in regions.sort_flagged_first()[:_NOTEBOOK_ROW_COUNT]],
        image=image,
    )


def describe_outcome(result: Result) -> str:
    """Return a few words that state the status or the flags, and the limit to a region of interest."""
    flags = [name for name, is_set in (("DCIS", result.flagged), ("invasive", result.invasive_flagged)) if is_set]
    finding = f"flagged as {' and '.join(flags)}" if flags else "not flagged"
    outcome = {"ok": finding, "no_tissue": "no tissue", "failed": "failed"}[result.status]
    return outcome if result.roi is None else f"{outcome} (region of interest only)"


def _check_analysed(result: Result) -> None:
    """An empty table for a failed slide would read as a slide without DCIS."""
    if result.status == "failed":
        raise InputError(f"the slide failed, so it has no regions to export: {result.error}")
