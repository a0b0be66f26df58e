"""evaluation.html: the metrics, plots and worst errors in one self-contained file."""

from collections.abc import Sequence
from pathlib import Path

from gpudcis.annotations.annotation import get_class_color
from gpudcis.evaluation import error_analysis, summary
from gpudcis.evaluation.curves import UNDETECTED_SCORE
from gpudcis.evaluation.matching import SlideComparison
from gpudcis.evaluation.schema import EvaluationRecord
from gpudcis.utils.templates import write_page


def write_evaluation_page(
    path: Path, record: EvaluationRecord, slides: Sequence[SlideComparison], plots: dict[str, bytes]
) -> None:
    """Write the page to `path`. `plots` holds PNG files by name."""
    error_groups = {
        "Worst false negatives": error_analysis.find_false_negatives(slides),
        "Worst false positives": error_analysis.find_false_positives(slides),
    }
    write_page(
        path,
        "evaluation/evaluation.html",
        counts=summary.format_counts(record),
        warnings=summary.list_warnings(record),
        table=summary.build_table(record),
        not_analysed=record.not_analysed,
        plots=plots,
        error_groups={
            title: list(zip(errors, error_analysis.render_thumbnails(errors), strict=True))
            for title, errors in error_groups.items()
        },
        colors={
            "Outlined lesion": error_analysis.LESION_COLOR,
            "Flagged as DCIS": get_class_color("DCIS"),
            "Flagged as invasive": get_class_color("Invasive"),
            "Not flagged": get_class_color("Benign"),
        },
        max_examples=error_analysis.MAX_EXAMPLES,
        undetected_score=UNDETECTED_SCORE,
    )
