"""The metrics as text, for the terminal and the page."""

from collections.abc import Iterator
from operator import attrgetter

from gpudcis.evaluation.schema import EvaluationRecord, Interval, Metrics

_METRIC_TITLES = {
    "auc": "ROC AUC, DCIS against benign and normal",
    "sensitivity": "DCIS slides flagged",
    "specificity": "Benign and normal slides not flagged",
    "false_positives_per_slide": "False positives per benign or normal slide",
    "lesions.sensitivity": "Outlined lesions flagged",
    "lesions.dice": "Dice over detected lesions",
    "epithelium.dice": "Epithelium Dice, all pixels",
    "epithelium.mean_dice": "Epithelium Dice, mean of slides",
    "invasive.auc": "ROC AUC, invasive against benign and normal",
    "invasive.sensitivity": "Invasive slides flagged as invasive",
    "invasive.flagged_at_all": "Invasive slides with either flag",
    "invasive.specificity": "Benign and normal slides not flagged as invasive",
}
FROC_TITLES = {"lesion_froc": "Lesion", "slide_froc": "Slide"}


def format_counts(record: EvaluationRecord) -> str:
    """Return one line that counts the slides by status and label."""
    slides = record.slides
    labels = ", ".join(f"{count} {label}" for label, count in record.labels.items() if count)
    return (
        f"{slides.ok} of {slides.total} slides analysed ({labels or 'none'}; patients: {record.patients}). "
        f"{slides.failed} failed, {slides.missing} missing, {slides.no_tissue} without tissue."
        + (f" Regions inside Ignore outlines: {record.ignored_regions}." if record.ignored_regions else "")
    )


def list_warnings(record: EvaluationRecord) -> list[str]:
    """Return a sentence for each group of slides that was left out, or that can bias the metrics."""
    counts = {
        "Left out, because the model was trained on them": len(record.training_slides),
        "Included, although the model was trained on other slides of their patients": len(
            record.training_patient_slides
        ),
        "Not checked against the training slides, which their model does not list": record.unchecked_slides,
    }
    return [f"{text}: {count} slide{'s' * (count != 1)}." for text, count in counts.items() if count] + [
        f"The results come from {len(values)} different {name}, and the metrics mix them."
        for name, values in (("models", record.models), ("thresholds", record.thresholds))
        if len(values) > 1
    ]


def build_table(record: EvaluationRecord) -> list[list[str]]:
    """Return a header row, then a row for each metric that is defined."""
    columns = {"Analysed slides (95% interval)": dict(_format_metrics(record))}
    if record.not_analysed_as_errors:
        columns["All slides, the others as errors"] = dict(_format_metrics(record.not_analysed_as_errors))
    titles = list(columns.values())[-1]
    return [["", *columns], *([title, *(cells.get(title, "-") for cells in columns.values())] for title in titles)]


def format_estimate(value: float, interval: Interval) -> str:
    """Format `value`, followed by `interval` if there is one."""
    return f"{value:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def _format_metrics(metrics: Metrics) -> Iterator[tuple[str, str]]:
    for field, title in _METRIC_TITLES.items():
        value, interval = attrgetter(field, f"{field}_ci95")(metrics)
        if value is not None:
            yield title, format_estimate(value, interval)
    for field, title in FROC_TITLES.items():
        if froc := getattr(metrics, field):
            for rate, value in froc.sensitivity.items():
                yield f"{title} sensitivity at {rate} FP per slide", format_estimate(value, froc.sensitivity_ci95[rate])
