"""Writing and loading one slide's result directory."""

import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import shapely

from gpudcis.annotations.annotation import AnnotationFormatError
from gpudcis.config.output import OutputSettings
from gpudcis.errors import InputError
from gpudcis.report import images, region_files
from gpudcis.report.crops import CropWriter
from gpudcis.report.measures import build_record
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.schema import ResultRecord, read_record, write_record
from gpudcis.report.slide_page import build_viewer, write_slide_page
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.result import Result
from gpudcis.utils.resources import read_resource_limits

_RESULT_FIELDS = (
    *("status", "error", "slide", "threshold", "invasive_threshold", "tissue_mm2", "epithelium_mm2", "excluded_mm2"),
    *("timings_s", "provenance"),
)
"""The fields of `ResultRecord` that `Result` takes unchanged."""


def write_result(
    result: Result,
    directory: Path,
    settings: OutputSettings,
    *,
    name: str,
    patient: str | None = None,
    case: str | None = None,
    block: str | None = None,
    slide_digest: str | None = None,
    source_url: str | None = None,
    dicom: dict[str, str] | None = None,
    in_training_set: bool | None = None,
) -> ResultRecord:
    """Write all files of `result` to `directory`, result.json last. The keyword arguments are stored in result.json.

    `directory` must be new, empty, or the one that `result` was loaded from. Returns the stored record, whose
    `timings_s` includes the time taken here, as `report` and within `total`.
    """
    start_time = time.perf_counter()
    directory, regions = Path(directory), RankedRegions(result)
    directory.mkdir(parents=True, exist_ok=True)
    identity = {"name": name, "patient": patient, "case": case, "block": block, "slide_digest": slide_digest}
    origin = {"source_url": source_url, "dicom": dicom, "in_training_set": in_training_set}
    record = build_record(result, regions, {**identity, **origin})
    # One more thread than CPUs, since the report's task waits for the tasks that it submits.
    with ThreadPoolExecutor(read_resource_limits().cpu_count + 1) as executor:
        report = executor.submit(_write_visual_report, directory, result, record, regions, settings.crops, executor)
        if result.slide and result.status != "failed":
            region_files.write_outlines(directory, result.path, result.slide, regions, settings.formats)
            region_files.write_region_table(directory, regions)
        if "parquet" in settings.formats and result.status == "ok":
            region_files.write_features(directory, result)
        report.result()
    timings_s = dict(result.timings_s)
    analysis_s = timings_s.pop("total", 0.0) - timings_s.pop("report", 0.0)
    report_s = time.perf_counter() - start_time
    timings_s |= {"report": round(report_s, 4), "total": round(analysis_s + report_s, 4)}
    record = record.model_copy(update={"timings_s": timings_s})
    write_record(directory, record)
    return record


def _write_visual_report(
    directory: Path, result: Result, record: ResultRecord, regions: RankedRegions, crop_count: int, executor: Executor
) -> None:
    """Write report.html and the images, which are encoded concurrently since their codecs release the GIL."""
    if result.slide is None or result.pictures is None:
        write_slide_page(directory, record, regions, {}, None)
        return
    info, tissue = result.slide, result.pictures.tissue
    stored = result.pictures if isinstance(result.pictures, images.StoredImages) else None
    files = {images.TISSUE_FILE: executor.submit(images.encode_tissue_png, tissue)}
    if result.pictures.margin_ink is not None:
        files[images.MARGIN_INK_FILE] = executor.submit(images.encode_mask_png, result.pictures.margin_ink)
    with LazySlideReader(result.path, info, result.provenance) as reader:
        overview = stored.overview if stored else images.fit_overview(result.pictures.overview, reader)
        overview_mpp = (get_extent_um(info) / overview.shape[1::-1]).max()
        writer = CropWriter(directory, reader, regions, tissue, overview_mpp, stored.crop_jpegs if stored else {})
        crops = {index: executor.submit(writer.write_crop, index) for index in regions.interleave_ranks()[:crop_count]}
        if result.status == "ok":
            files[images.OVERLAY_FILE] = executor.submit(images.draw_overlay, overview, info, regions)
        overview_jpeg = stored.overview_jpeg if stored else images.encode_jpeg(overview)
        (directory / images.OVERVIEW_FILE).write_bytes(overview_jpeg)
        viewer = build_viewer(info, tissue, overview_jpeg, regions, result.roi)
        write_slide_page(directory, record, regions, {index: crop.result() for index, crop in crops.items()}, viewer)
    for file_name, content in files.items():
        (directory / file_name).write_bytes(content.result())


def load_result(directory: Path | str, *, pictures: bool = True) -> Result:
    """Load the result that `write_result` stored in `directory`. Raises `InputError` if it is invalid or edited.

    With `pictures=False`, neither the images nor the features are read.
    """
    directory = Path(directory)
    record = read_record(directory)
    try:
        result = Result(
            Path(record.path),
            **{field: getattr(record, field) for field in _RESULT_FIELDS},
            roi=shapely.from_wkt(record.roi),
            url=record.source_url,
            warnings=list(record.warnings),
            regions=region_files.read_regions(directory, record.slide) if record.slide and record.region_count else [],
            pictures=images.load_images(directory) if pictures else None,
            features=region_files.read_features(directory) if pictures else {},
        )
    except (OSError, ValueError, TypeError, SyntaxError, shapely.errors.ShapelyError, AnnotationFormatError) as error:
        raise InputError(f"{directory}: the result is damaged ({error}); analyse the slide again") from error
    if len(result.regions) != (record.region_count or 0) or result.score != record.score:
        path = directory / region_files.GEOJSON_FILE
        raise InputError(f"{path}: was changed since it was written; rename the edited file and run again")
    return result
