"""The ROC and FROC curves as PNG files."""

from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpudcis.evaluation.metrics import FALSE_POSITIVE_RATES
from gpudcis.evaluation.schema import EvaluationRecord
from gpudcis.evaluation.summary import FROC_TITLES, format_estimate

PLOT_FILES = {field: f"{field}.png" for field in ("roc", *FROC_TITLES)}
_BLUE, _VERMILION = "#0072b2", "#d55e00"


def draw_plots(record: EvaluationRecord) -> dict[str, bytes]:
    """Return a PNG, by file name, for each curve that `record` holds."""
    plots = {}
    for field, file_name in PLOT_FILES.items():
        if not getattr(record, field):
            continue
        figure = Figure(figsize=(5.2, 4.4), dpi=130)
        axes = figure.add_axes((0.12, 0.12, 0.84, 0.8), ylim=(-0.02, 1.02), ylabel="Sensitivity")
        draw_curve = _draw_roc if field == "roc" else _draw_froc
        draw_curve(axes, record, field)
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right", fontsize="small")
        figure.savefig(buffer := BytesIO(), format="png")
        plots[file_name] = buffer.getvalue()
    return plots


def _list_curves(record: EvaluationRecord, field: str) -> list[tuple[Any, dict[str, Any]]]:
    """Return the curve in `field` for the analysed slides and, if it differs, for all slides, each with its style."""
    curves = [(getattr(record, field), {"color": _BLUE, "label": "Analysed slides"})]
    if record.not_analysed_as_errors:
        style = {"color": _VERMILION, "linestyle": "--", "label": "All slides, those not analysed as errors"}
        curves.append((getattr(record.not_analysed_as_errors, field), style))
    return curves


def _draw_roc(axes: Axes, record: EvaluationRecord, field: str) -> None:
    axes.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
    for roc, style in _list_curves(record, field):
        axes.plot(roc.false_positive_rate, roc.sensitivity, **style)
    title = f"ROC: AUC {format_estimate(record.auc or 0, record.auc_ci95)}"
    axes.set(xlim=(-0.02, 1.02), xlabel="Fraction of benign and normal slides flagged", title=title)


def _draw_froc(axes: Axes, record: EvaluationRecord, field: str) -> None:
    max_rate = FALSE_POSITIVE_RATES[-1] + 1
    for froc, style in _list_curves(record, field):
        rates, sensitivities = [0, *froc.curve.false_positives_per_slide], [0, *froc.curve.sensitivity]
        axes.step([*rates, max(max_rate, rates[-1])], [*sensitivities, sensitivities[-1]], where="post", **style)
    froc = getattr(record, field)
    axes.plot(FALSE_POSITIVE_RATES, list(froc.sensitivity.values()), "o", color=_BLUE, markersize=4)
    if all(intervals := list(froc.sensitivity_ci95.values())):
        low, high = zip(*intervals, strict=True)
        axes.vlines(FALSE_POSITIVE_RATES, low, high, color=_BLUE, alpha=0.3, linewidth=5, label="95% interval")
    title = f"{FROC_TITLES[field]} FROC"
    axes.set(xlim=(-0.1, max_rate), xlabel="False positives per benign or normal slide", title=title)
