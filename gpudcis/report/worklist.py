"""summary.csv and index.html: the slides of a batch, most urgent first."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from gpudcis.report.schema import SUMMARY_COLUMNS, SummaryRow
from gpudcis.utils.atomic_write import write_atomically
from gpudcis.utils.tables import write_table
from gpudcis.utils.templates import write_page

_PAGE_COLUMNS = (
    *("slide", "patient", "status", "flagged", "invasive_flagged", "error", "warnings", "score", "invasive_score"),
    *("flagged_regions", "flagged_mm2", "flagged_extent_mm", "ink_distance_mm", "tissue_mm2", "excluded_total_mm2"),
    *("case", "model_digest", "threshold", "invasive_threshold", "superseded_by", "format", "roi_mm2"),
)


def write_worklist(output_directory: Path, rows: Iterable[SummaryRow]) -> None:
    """Replace summary.csv and index.html in `output_directory`, each atomically."""
    rows = sorted(rows, key=_get_priority)
    with write_atomically(Path(output_directory) / "summary.csv") as path:
        write_table(path, SUMMARY_COLUMNS, ({**vars(row), "warnings": " | ".join(row.warnings)} for row in rows))
    columns = {column: [getattr(row, column) for row in rows] for column in _PAGE_COLUMNS}
    columns["link"] = [quote(os.fsencode(row.slide)) for row in rows]
    written_at = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    with write_atomically(Path(output_directory) / "index.html") as path:
        write_page(path, "report/pages/worklist.html", columns=columns, written_at=written_at)


def _get_priority(row: SummaryRow) -> tuple[bool, bool, bool, float, str]:
    return row.status != "failed", not row.any_flagged, row.is_fully_analysed, -(row.score or 0), row.slide
