"""From a table of images to a table of descriptors."""

import math
from collections.abc import Sequence
from pathlib import Path

from gpudcis.mammography import records
from gpudcis.mammography.descriptors.preprocessing import Measures
from gpudcis.mammography.descriptors.registry import CENTERED_HGD, VARIANTS, compute_descriptors
from gpudcis.mammography.outputs import open_output_file
from gpudcis.mammography.patches import read_patch, resolve_image_path
from gpudcis.mammography.process_pool import ProcessPool
from gpudcis.utils.tables import Row, write_table

FORMAT_VERSION = 1


def write_features(
    table_path: Path, output_path: Path, pool: ProcessPool, subset: str | None = None, include_centered: bool = False
) -> int:
    """Write the descriptors of each lesion in the table at `table_path`; return the row count."""
    rows = records.read_rows(table_path, subset)
    metadata = [_parse_metadata(row) for row in rows]
    variants = [variant for variant in VARIANTS if include_centered or not variant.startswith(CENTERED_HGD)]
    with open_output_file(output_path, [table_path, *map(resolve_image_path, rows)]) as temporary_path:
        descriptors = pool.map(compute_row_descriptors, [(row, variants) for row in rows])
        output_rows = [fields | measures for fields, measures in zip(metadata, descriptors, strict=True)]
        write_table(temporary_path, list(output_rows[0]), output_rows)
    return len(rows)


def compute_row_descriptors(row: Row, variants: Sequence[str]) -> Measures:
    """Return the measures of `variants` for the row's patch, and its bit depth as `bits`."""
    patch, bits = read_patch(row)
    return {"bits": bits} | compute_descriptors(patch, variants)


def check_feature_format(row: Row) -> None:
    """Raise `InputError` if the row's `feature_format` is newer than `FORMAT_VERSION`."""
    if (row.parse_number("feature_format") or FORMAT_VERSION) > FORMAT_VERSION:
        raise row.make_error(
            "these descriptors come from a newer gpudcis; upgrade, or run `gpudcis mammo features` again"
        )


def _parse_metadata(row: Row) -> dict[str, object]:
    clinical = {column: records.parse_value(row, column) for column in records.CLINICAL_COLUMNS}
    return {
        **{column: row[column] for column in records.ID_COLUMNS if column in row},
        "view": records.parse_view(row),
        "label": records.parse_label(row),
        **{column: None if math.isnan(number) else f"{number:g}" for column, number in clinical.items()},
        "feature_format": FORMAT_VERSION,
    }
