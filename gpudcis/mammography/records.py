"""Parsing a lesion table's rows, with BCDR's column names or the generic ones."""

import math
import re
from pathlib import Path

from gpudcis.errors import InputError
from gpudcis.utils.tables import Row, is_total_label, make_heading_key, read_table

MAX_ROWS = 3600  # keeps a descriptor table under the size limit of `read_table`
ID_COLUMNS = (
    "file", "image_filename", "subset", "patient_id", "study_id", "series", "lesion_id", "segmentation_id", "side",
)  # fmt: skip
FINDING_COLUMNS = (
    "mammography_nodule",
    "mammography_calcification",
    "mammography_microcalcification",
    "mammography_axillary_adenopathy",
    "mammography_architectural_distortion",
    "mammography_stroma_distortion",
)
CLINICAL_COLUMNS = ("age", "density", *FINDING_COLUMNS)

_OTHER_COLUMNS = ("image_view", "breast_density", "lw_x_points", "lw_y_points", "feature_format")
_COLUMN_BY_KEY = {make_heading_key(column): column for column in (*ID_COLUMNS, *CLINICAL_COLUMNS, *_OTHER_COLUMNS)}
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "?", "-")
_LABELS = {"benign": "benign", "benign_without_callback": "benign", "malign": "malignant", "malignant": "malignant"}
_VIEWS = {
    **dict.fromkeys(("cc", "rcc", "lcc", "1", "2"), "CC"),
    **dict.fromkeys(("mlo", "rmlo", "lmlo", "ro", "lo", "3", "4"), "MLO"),
}
_YES_NO = {"yes": 1, "true": 1, "no": 0, "false": 0}
_DENSITY_LETTERS = {"a": 1, "b": 2, "c": 3, "d": 4}
_POINT_FOR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_DECIMAL_COMMA = re.compile(r";[+-]?\d+,\d+;")


def read_rows(path: Path, subset: str | None = None) -> list[Row]:
    """Return the rows of the CSV file at `path`, optionally only those of `subset`.

    Raises `InputError` for no rows, more than `MAX_ROWS`, or a row without a `patient_id`.
    """
    rows = [row for row in read_table(path, ["patient_id"]) if not is_total_label(row["patient_id"])]
    aliases = {
        heading: column
        for heading in (rows[0] if rows else ())
        if (column := _COLUMN_BY_KEY.get(make_heading_key(heading), heading.replace(" ", "_"))) != heading
    }
    for row in rows:
        for heading, column in aliases.items():
            if row.setdefault(column, row[heading]) != row.pop(heading):
                raise row.make_error(f"two columns mean {column} and disagree; remove {heading!r}")
    if subset is not None:
        subset_rows = [row for row in rows if row.get("subset", "").casefold() == subset.casefold()]
        if not subset_rows:
            raise InputError(
                f"{path}: no row has the subset {subset!r} (found {', '.join(list_subsets(rows)) or 'none'})"
            )
        rows = subset_rows
    if not rows:
        raise InputError(f"{path}: no rows below the header")
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path}: {len(rows)} rows is over the limit of {MAX_ROWS}; split the table")
    for row in rows:
        if row["patient_id"].lower() in _MISSING_VALUES:
            raise row.make_error("no patient_id; without it one patient could be both trained and tested on")
    return rows


def list_subsets(rows: list[Row]) -> list[str]:
    """Return the distinct values of the `subset` column, in upper case."""
    return sorted({row.get("subset", "").upper() for row in rows} - {""})


def parse_label(row: Row) -> str:
    """Return `benign`, `malignant`, or '' if the row has no label."""
    return _parse_category(row, ("label", "classification"), _LABELS, "benign or malignant")


def parse_view(row: Row) -> str:
    """Return `CC`, `MLO`, or '' if the row has no view."""
    return _parse_category(row, ("view", "image_view"), _VIEWS, "CC or MLO, or BCDR's 1 to 4")


def is_mass(row: Row) -> bool:
    """Return whether the lesion is a mass; true if `mammography_nodule` is missing."""
    return parse_value(row, "mammography_nodule") != 0


def parse_value(row: Row, column: str) -> float:
    """Return a clinical or descriptor cell as a number, NaN if it is missing. Raises `InputError` if it is invalid."""
    if column == "density":
        return _parse_bounded_number(row, "density" if "density" in row else "breast_density", _DENSITY_LETTERS, 4)
    if column == "age":
        return _parse_bounded_number(row, column, {}, 130)
    if column in FINDING_COLUMNS:
        return _parse_bounded_number(row, column, _YES_NO, 1)
    return _parse_number(row, column)


def _parse_bounded_number(row: Row, column: str, aliases: dict[str, int], maximum: int) -> float:
    text = row.get(column, "").lower()
    number = aliases[text] if text in aliases else _parse_number(row, column)
    if number < 0 or number > maximum:
        raise row.make_error(
            f"{column} is {row[column]!r}; write a number from 0 to {maximum}, or leave the cell empty"
        )
    return number


def _parse_number(row: Row, column: str) -> float:
    text = row.get(column, "").lower()
    if _POINT_FOR_THOUSANDS.fullmatch(text) and _DECIMAL_COMMA.search(f";{';'.join(row.values())};"):
        raise row.make_error(f"{column} is {text!r} in a row with decimal commas; save numbers without thousands marks")
    number = None if text in _MISSING_VALUES else row.parse_number(column)
    return math.nan if number is None else number


def _parse_category(row: Row, columns: tuple[str, str], categories: dict[str, str], expected: str) -> str:
    values = set()
    for column in columns:
        # A spreadsheet or data frame writes the code 2 as 2.0 once the column has a gap.
        text = row.get(column, "").lower().removesuffix(".0").removesuffix(",0")
        if text in categories:
            values.add(categories[text])
        elif text not in _MISSING_VALUES:
            raise row.make_error(f"{column} is {row[column]!r}; write {expected}")
    if len(values) > 1:
        raise row.make_error(f"{' and '.join(columns)} disagree; keep one of them")
    return values.pop() if values else ""
