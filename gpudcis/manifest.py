"""The manifest: a table of slides with what is known of each."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Literal, cast, get_args

from gpudcis.errors import InputError
from gpudcis.utils.tables import Row, is_total_label, read_table

Label = Literal["normal", "benign", "dcis", "invasive"]
LABELS: tuple[Label, ...] = get_args(Label)
MANIFEST_SUFFIXES = (".csv", ".tsv")

# Ignoring `Patient ID` as an unknown column would quietly split one patient across folds.
_COLUMN_ALIASES = {
    "label": r"labels?(id)?",
    "patient": r"patients?(id|no|number|name|code)?",
    "case": r"cases?(id|no|number)?",
    "block": r"blocks?(id|no|number)?",
    "annotations": r"annotations?(id|file|path)?",
    "mask": r"masks?(id|file|path)?",
    "mpp": r"mpps?|micro(n|meter|metre)sperpixel|[uµ]m(per)?(px|pixel)",
}
# A password can contain `/`, as AWS secret keys do. A colon that no port number follows starts one.
_URL_CREDENTIALS = re.compile(r"\A(?:[^/:\[]*:(?!\d+/).*|[^/]*)@")
_HEADING_NOISE = re.compile(r"\(.*\)|\[.*\]|[\W_]")
"""A unit in brackets, spaces and punctuation."""
_IDENTIFIER_COLUMNS = ("patient", "case", "block")
# How R, pandas and spreadsheets write an empty cell.
_EMPTY_CELLS = {"na", "n/a", "#n/a", "nan", "null"}


@dataclass(frozen=True)
class ManifestEntry:
    """One row of a manifest. Paths are absolute, and `mpp` is in µm per pixel."""

    slide: Path
    name: str
    """The result's path below the output directory: relative, with `/`, and unique in its manifest."""
    label: Label | None
    patient: str
    """As written, or `name` if the cell is empty."""
    mpp: float | None = None
    annotations: Path | None = None
    mask: Path | None = None
    case: str | None = None
    """The identifier of the specimen or accession, which groups slides in the worklist."""
    block: str | None = None
    """The identifier of the tissue block within the case."""
    url: str | None = None
    """The `slide` cell, verbatim, if it is a URL. `slide` then names no local file."""

    @property
    def explicit_patient(self) -> str | None:
        """The patient, or None if the manifest names none."""
        return None if self.patient == self.name else self.patient


def read_manifest(path: Path | str, *, require_patient: bool = False) -> list[ManifestEntry]:
    """Return the slides of the manifest at `path` in order, each once. The files that it names need not exist.

    Raises `InputError`, with the line number, for an invalid cell, conflicting rows or, if `require_patient`, a row
    without a patient.
    """
    path = Path(path)
    directory = path.parent.resolve()
    rows = [row for row in read_table(path, ["slide"]) if not _is_total_row(row, directory)]
    if not rows:
        raise InputError(f"{path}: lists no slides; add a row for each below the header")
    aliases = _find_column_aliases(rows[0])
    spellings: dict[tuple[str, str], str] = {}
    entries_by_name: dict[str, tuple[ManifestEntry, Row]] = {}
    for row in rows:
        row.update({column: row[heading] for column, heading in aliases.items()})
        row.update({column: "" for column, cell in row.items() if cell.lower() in _EMPTY_CELLS})
        for column in _IDENTIFIER_COLUMNS:
            if identifier := row.get(column):
                row[column] = spellings.setdefault((column, identifier.casefold()), identifier)
        entry = _parse_entry(row, directory)
        if require_patient and not row.get("patient"):
            raise row.make_error(
                "no patient; fill in the `patient` column, so that one patient's slides are never split between folds "
                "or counted as independent. If every slide is from a different patient, copy the `slide` column into it"
            )
        first, first_row = entries_by_name.setdefault(entry.name, (entry, row))
        if first != entry:
            column = next(
                field.name
                for field in fields(ManifestEntry)
                if getattr(first, field.name) != getattr(entry, field.name)
            )
            raise row.make_error(f"{entry.name!r} is also on line {first_row.line} with another {column}; keep one row")
    for name, (_, row) in entries_by_name.items():
        while name := name.rpartition("/")[0]:
            if name in entries_by_name:
                raise row.make_error(
                    f"its results would lie inside those of line {entries_by_name[name][1].line}; keep one row"
                )
    return [entry for entry, _ in entries_by_name.values()]


def _is_total_row(row: Row, directory: Path) -> bool:
    return is_total_label(row["slide"]) and not (directory / row["slide"]).exists()


def _find_column_aliases(row: Row) -> dict[str, str]:
    """Return the heading of each optional column that is spelled another way."""
    aliases: dict[str, str] = {}
    for heading in row:
        for column, pattern in _COLUMN_ALIASES.items():
            if column not in row and re.fullmatch(pattern, _HEADING_NOISE.sub("", heading)):
                aliases.setdefault(column, heading)
    return aliases


def _parse_entry(row: Row, directory: Path) -> ManifestEntry:
    slide = _parse_path(row, "slide", directory)
    if slide is None:
        raise row.make_error("the slide cell is empty; name the file, or remove the row")
    label = row.get("label", "").lower()
    if label and label not in LABELS:
        raise row.make_error(f"unknown label {row['label']!r}; use {', '.join(LABELS)}, or leave it empty")
    mpp = row.parse_number("mpp")
    if mpp is not None and mpp <= 0:
        raise row.make_error(f"mpp is {row['mpp']!r}; give the micrometres per pixel, or leave it empty")
    url = row["slide"] if "://" in row["slide"] else None
    name = _build_url_name(url) if url else _build_result_name(slide, directory, is_absolute=row["slide"][0] == "/")
    if not name:
        raise row.make_error("the slide's URL has no host or path; write it in full")
    if url:  # Error messages quote `slide`, so it must not hold the URL's credentials or query.
        slide = directory / f"{url.partition('://')[0]}:" / name
    return ManifestEntry(
        slide=slide,
        name=name,
        label=cast(Label, label) or None,
        patient=row.get("patient") or name,
        mpp=mpp,
        annotations=_parse_path(row, "annotations", directory),
        mask=_parse_path(row, "mask", directory),
        case=row.get("case") or None,
        block=row.get("block") or None,
        url=url,
    )


def _parse_path(row: Row, column: str, directory: Path) -> Path | None:
    text = row.get(column)
    if not text:
        return None
    if "\0" in text or "\n" in text:
        raise row.make_error(f"{column} {text[:80]!r} is not a file name; write one path in the cell")
    return Path(os.path.normpath(directory / text.replace("\\", "/")))


def _build_url_name(url: str) -> str:
    """Return the host and path, without the credentials and query that a URL can carry."""
    parts = _URL_CREDENTIALS.sub("", url.partition("://")[2].partition("?")[0]).split("/")
    return "/".join("_up" if part == ".." else part for part in parts if part not in ("", "."))


def _build_result_name(slide: Path, directory: Path, *, is_absolute: bool) -> str:
    """The path below the manifest; for a slide elsewhere, `_root` stands for a leading `/` and `_up` for `..`.

    A name depends on its own row alone, so adding rows never moves a result.
    """
    parts = PurePosixPath(os.path.relpath(slide, directory)).parts or ("..", directory.name)
    if is_absolute and parts[0] == "..":
        parts = ("_root", *slide.parts[1:])
    return "/".join("_up" if part == ".." else part for part in parts)
