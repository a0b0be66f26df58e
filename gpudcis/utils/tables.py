"""CSV tables, read as spreadsheets save them and written so that spreadsheets show text as text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from gpudcis.errors import InputError, MissingColumnError

MAX_BYTES = 64 << 20
MAX_ROWS = 200_000
MAX_CELLS = 20_000_000
_SEPARATORS = ",;\t|"
_MAX_HEADER_ROW = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ESCAPED_STARTS = tuple(f"'{start}" for start in _FORMULA_STARTS)
_CODE_FENCE = "```"
"""Ends a table that was copied from a Markdown document."""
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Row(dict[str, str]):
    """One row's trimmed cells by lower-case column name; an empty cell is ''."""

    def __init__(self, cells: Iterable[tuple[str, str]], path: Path, line: int, separator: str) -> None:
        super().__init__(cells)
        self.path = path
        self.line = line
        self._separator = separator

    def make_error(self, message: str) -> InputError:
        """Return an error that prefixes `message` with the file and the line number."""
        return InputError(f"{self.path}, line {self.line}: {message}")

    def parse_number(self, column: str) -> float | None:
        """Return the cell in `column` as a number; None if it is empty or absent.

        A decimal comma is accepted. Raises `InputError` if the number is ambiguous or not finite.
        """
        text = self.get(column)
        if not text:
            return None
        # Spreadsheets separate by semicolons exactly where the comma is the decimal mark.
        if self._separator != ";" and _THOUSANDS.fullmatch(text):
            raise self.make_error(f"the comma in {column} {text!r} may mark decimals or thousands; use a decimal point")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.make_error(f"{column} is {text!r}; write a plain number, or leave the cell empty")
        return value


def read_table(path: Path | str, required: Sequence[str]) -> list[Row]:
    """Return the non-empty rows below the header, which is the first row that holds every `required` column.

    Raises `InputError` if the file at `path` is unreadable, invalid or past the size limits.
    """
    path = Path(path)
    text = _read_text(path)
    separator, header_index = _find_header(path, text, [name.lower() for name in required])
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    try:
        columns = _normalize_headings(next(islice(reader, header_index, None)), required)
        if duplicate := _find_duplicate(filter(None, columns)):
            raise InputError(f"{path}, line {reader.line_num}: two columns are named {duplicate!r}; rename one")
        last_line, has_unpaired_quote = reader.line_num, text.count('"') % 2
        max_row_count = min(MAX_ROWS, MAX_CELLS // len(columns))
        for raw_cells in reader:
            line, last_line = last_line + 1, reader.line_num
            cells = [_unescape_formula(cell.strip()) for cell in raw_cells]
            if not any(cells) or cells == [_CODE_FENCE] or _is_repeated_header(cells, columns, required):
                continue
            cells += [""] * (len(columns) - len(cells))
            row = Row((pair for pair in zip(columns, cells, strict=False) if pair[0]), path, line, separator)
            if any(cells[len(columns) :]):
                raise row.make_error(
                    f"more cells than the header has; put quotes around a value that holds {separator!r}"
                )
            if last_line > line and has_unpaired_quote:
                raise row.make_error("a quotation mark is never closed; close or remove it")
            if len(rows) == max_row_count:
                raise InputError(f"{path}: past the limit of {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; split it")
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error}); check its quotes") from error
    return rows


def write_table(path: Path | str, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write `columns` of each row as UTF-8 CSV. None and absent values are empty; booleans are `true` and `false`."""
    with Path(path).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, columns))
        writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | Path) and str(value).startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith(_ESCAPED_STARTS) else cell


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MB for a table; split it")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot read the table: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from error


def _find_header(path: Path, text: str, required: list[str]) -> tuple[str, int]:
    """Return the separator and index of the widest row that holds the `required` columns."""
    lines = list(islice(io.StringIO(text), _MAX_HEADER_ROW))
    candidates = []
    for separator in _SEPARATORS:
        try:
            for index, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True)):
                candidates.append((separator, index, list(filter(None, _normalize_headings(cells, required)))))
        except csv.Error:
            continue
    if not candidates:
        raise MissingColumnError(
            f"{path}: holds no table; its first row must name the columns, with {', '.join(required)}"
        )
    separator, index, names = max(
        candidates, key=lambda row: (sum(name in row[2] for name in required), len(row[2]), -row[1])
    )
    if missing := [name for name in required if name not in names]:
        actual = ", ".join(map(repr, names))[:200] or "nothing"
        raise MissingColumnError(
            f"{path}: no column named {', '.join(missing)} (found {actual}); add it to the header row"
        )
    if len(names) > 1:
        # A longer row further down may hold a column's name by chance.
        index = min(
            row_index
            for delimiter, row_index, headings in candidates
            if delimiter == separator and len(headings) > 1 and {*required} <= {*headings}
        )
    return separator, index


def is_total_label(cell: str) -> bool:
    """Return whether `cell` is the label that a spreadsheet gives a row of totals."""
    return cell.lower().rstrip(":") in {"total", "totals", "subtotal", "grand total", "sum"}


def make_heading_key(heading: str) -> str:
    """Return `heading` in lower case without spaces, hyphens and underscores, so that its spellings compare equal."""
    return "".join(heading.lower().replace("_", " ").replace("-", " ").split())


def _normalize_headings(cells: Iterable[str], required: Sequence[str]) -> list[str]:
    """Return the headings in lower case, with any spelling of a `required` column replaced by its name."""
    required_by_key = {make_heading_key(name): name.lower() for name in required}
    headings = (_unescape_formula(cell.strip()).lower() for cell in cells)
    return [required_by_key.get(make_heading_key(heading), heading) for heading in headings]


def _is_repeated_header(cells: list[str], columns: list[str], required: Sequence[str]) -> bool:
    # The first cell is compared first, so that a data row costs one comparison.
    return _normalize_headings(cells[:1], required) == columns[:1] and _normalize_headings(cells, required) == columns


def _find_duplicate(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None
