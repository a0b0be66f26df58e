"""Running an evaluation: a manifest and its results in; metrics.json, a table, plots and a page out."""

import json
from pathlib import Path

from gpudcis.config.labels import LabelSettings
from gpudcis.errors import InputError
from gpudcis.evaluation.matching import SlideComparison
from gpudcis.evaluation.metrics import build_evaluation_record
from gpudcis.evaluation.page import write_evaluation_page
from gpudcis.evaluation.plots import PLOT_FILES, draw_plots
from gpudcis.evaluation.result_lookup import ResultLookup
from gpudcis.evaluation.schema import EvaluationRecord
from gpudcis.manifest import read_manifest
from gpudcis.utils.tables import write_table

METRICS_FILE, TABLE_FILE, PAGE_FILE = "metrics.json", "per_slide.csv", "evaluation.html"
_COLUMNS = (
    *("slide", "patient", "label", "status", "score", "flagged", "invasive_score", "invasive_flagged", "flags"),
    *("lesions", "lesions_found", "lesion_dice", "epithelium_dice", "error", "in_training_set"),
)


def run_evaluation(
    manifest: Path, results_directory: Path, output_directory: Path, settings: LabelSettings
) -> EvaluationRecord:
    """Evaluate the results of `manifest`, replace any evaluation in `output_directory`, and return its metrics.

    Raises `InputError` if a patient, all labels or all results are missing, or if a file cannot be read or written.
    """
    entries = read_manifest(manifest, require_patient=True)
    if not any(entry.label or entry.annotations or entry.mask for entry in entries):
        raise InputError(f"{manifest}: nothing to evaluate against; fill in a label, annotations or mask column")
    if manifest.resolve() == (output_directory / TABLE_FILE).resolve():
        raise InputError(f"{manifest}: the evaluation would overwrite it; choose another output directory")
    lookup = ResultLookup(results_directory)
    slides = [lookup.compare_entry(entry, settings) for entry in entries]
    if all(slide.status == "missing" for slide in slides):
        raise InputError(f"{results_directory}: holds no result for any slide of {manifest} ({slides[0].error})")
    record = build_evaluation_record(slides)
    try:
        _write_files(output_directory, record, slides)
    except OSError as error:
        raise InputError(f"{output_directory}: cannot write the evaluation: {error.strerror}") from error
    return record


def _write_files(directory: Path, record: EvaluationRecord, slides: list[SlideComparison]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name in (METRICS_FILE, TABLE_FILE, PAGE_FILE, *PLOT_FILES.values()):
        (directory / name).unlink(missing_ok=True)
    values = {"format": record.format, "slides": record.slides.model_dump(), **record.model_dump()}
    (directory / METRICS_FILE).write_text(json.dumps(values, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    write_table(directory / TABLE_FILE, _COLUMNS, map(_build_row, slides))
    plots = draw_plots(record)
    for name, png in plots.items():
        (directory / name).write_bytes(png)
    write_evaluation_page(
        directory / PAGE_FILE, record, [slide for slide in slides if not slide.in_training_set], plots
    )


def _build_row(slide: SlideComparison) -> dict[str, object]:
    row: dict[str, object] = {"slide": slide.entry.name, "patient": slide.entry.explicit_patient, "label": slide.label}
    row.update(
        status=slide.status,
        error=slide.error,
        lesions=len(slide.lesions) or None,
        in_training_set=slide.in_training_set,
    )
    if slide.is_analysed:
        row.update(score=slide.score, flagged=slide.flagged, flags=slide.flag_count)
        row.update(invasive_score=slide.invasive_score, invasive_flagged=slide.invasive_flagged)
        row.update(lesion_dice=slide.lesion_dice, epithelium_dice=slide.epithelium_dice)
        row.update(lesions_found=slide.detected_lesion_count if slide.lesions else None)
    return row
