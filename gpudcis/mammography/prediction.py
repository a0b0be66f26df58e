"""Score new masses with a trained bundle, from their images or from a table of descriptors."""

from pathlib import Path

import numpy as np

from gpudcis.errors import InputError
from gpudcis.mammography import records
from gpudcis.mammography.bundle import ModelManifest, load_bundle
from gpudcis.mammography.descriptors.registry import get_variant
from gpudcis.mammography.features import check_feature_format, compute_row_descriptors
from gpudcis.mammography.outputs import open_output_file
from gpudcis.mammography.patches import has_image_columns, resolve_image_path
from gpudcis.mammography.process_pool import ProcessPool
from gpudcis.utils.tables import Row, write_table


def write_predictions(
    model_directory: Path, table_path: Path, output_path: Path, pool: ProcessPool, subset: str | None = None
) -> tuple[int, int]:
    """Write each row's probability of malignancy, or a note instead. Returns the scored and total row counts."""
    bundle = load_bundle(model_directory)
    rows = records.read_rows(table_path, subset)
    columns = [column.name for column in bundle.manifest.columns]
    variants = _list_missing_variants(rows[0], columns)
    input_paths = [table_path, *model_directory.iterdir(), *map(resolve_image_path, rows if variants else [])]
    with open_output_file(output_path, input_paths) as temporary_path:
        if variants:
            descriptors = pool.map(compute_row_descriptors, [(row, variants) for row in rows])
            for row, measures in zip(rows, descriptors, strict=True):
                row.update({name: repr(number) for name, number in measures.items()})
        values = np.array([[records.parse_value(row, column) for column in columns] for row in rows])
        output_rows = [
            _build_output_row(row, bundle.manifest, numbers) for row, numbers in zip(rows, values, strict=True)
        ]
        for output_row, probability in zip(output_rows, bundle.predict_probabilities(values), strict=True):
            output_row["malignancy"] = "" if output_row["note"] else f"{probability:.4f}"
        write_table(temporary_path, list(output_rows[0]), output_rows)
    return sum(not output_row["note"] for output_row in output_rows), len(output_rows)


def _list_missing_variants(row: Row, columns: list[str]) -> list[str]:
    present = {*row, "density"} if "breast_density" in row else set(row)
    absent = {column: get_variant(column) for column in columns if column not in present}
    if missing := [column for column, variant in absent.items() if not (variant and has_image_columns(row))]:
        raise InputError(f"{row.path}: lacks {len(missing)} of the model's columns, such as {', '.join(missing[:4])}")
    return sorted(set(filter(None, absent.values())))


def _build_output_row(row: Row, manifest: ModelManifest, values: np.ndarray) -> dict[str, str]:
    check_feature_format(row)
    bits = row.parse_number("bits")
    if bits and manifest.bits and bits not in manifest.bits:
        # Bit depths rarely share an intensity scale: 14-bit values in a 16-bit file read as a quarter as bright.
        trained_bits = " and ".join(map(str, manifest.bits))
        raise row.make_error(
            f"the image has {bits:g} bits, but the model was trained on {trained_bits}; retrain it on such images"
        )
    note = ""
    if manifest.masses_only and not records.is_mass(row):
        note = "not scored: not a mass"
    elif missing := [manifest.columns[i].name for i in np.flatnonzero(np.isnan(values))]:
        note = f"not scored: no {', '.join(missing[: len(records.CLINICAL_COLUMNS)])}"
    ids = {column: row[column] for column in records.ID_COLUMNS if column in row}
    return ids | {"view": records.parse_view(row), "label": records.parse_label(row), "malignancy": "", "note": note}
