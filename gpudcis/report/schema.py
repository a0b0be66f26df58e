"""The stored records of a result: result.json and the slide's row of summary.csv."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gpudcis.errors import InputError
from gpudcis.slides.info import SlideInfo

FORMAT_VERSION = 1
RECORD_FILE = "result.json"


class _Findings(BaseModel):
    """The fields common to both records, in column order. docs/results.md defines each."""

    model_config = ConfigDict(frozen=True)

    patient: str | None = None
    status: Literal["ok", "no_tissue", "failed"]  # Importing `result.Status` would load NumPy in the scheduler.
    score: float | None = None
    flagged: bool | None = None
    invasive_score: float | None = None
    invasive_flagged: bool | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()
    flagged_regions: int | None = None
    flagged_mm2: float | None = None
    flagged_largest_mm: float | None = None
    flagged_extent_mm: float | None = None
    invasive_regions: int | None = None
    invasive_mm2: float | None = None
    invasive_largest_mm: float | None = None
    invasive_extent_mm: float | None = None
    ink_distance_mm: float | None = None
    region_count: int | None = None
    tissue_mm2: float | None = None
    epithelium_mm2: float | None = None
    excluded_total_mm2: float | None = None
    threshold: float | None = None
    invasive_threshold: float | None = None
    format: int | None = None
    case: str | None = None
    block: str | None = None
    slide_digest: str | None = None
    model_digest: str | None = None
    roi_mm2: float | None = None

    @property
    def any_flagged(self) -> bool:
        """Whether the slide is flagged for DCIS or for invasive carcinoma."""
        return bool(self.flagged or self.invasive_flagged)

    @property
    def is_fully_analysed(self) -> bool:
        """Whether the findings describe the whole slide."""
        return self.status == "ok" and self.roi_mm2 is None


_REQUIRED_FINDINGS = tuple(takewhile(lambda name: name != "case", _Findings.model_fields))
"""Release 0.1.0 did not write the fields from `case` on."""
SUMMARY_COLUMNS = ("slide", *_Findings.model_fields, "superseded_by")


class SummaryRow(_Findings):
    """One slide's row of summary.csv. Scores, flags and measures are None unless `status` is `ok`.

    Store or log it as `model_dump(exclude_unset=True)`, and read it back with `model_validate`.
    """

    slide: str
    """The result directory, relative to the output directory."""
    superseded_by: str | None = None
    """The `slide` of the row whose different content has since arrived under this slide's name."""


class ResultRecord(_Findings):
    """The content of result.json."""

    name: str
    excluded_mm2: dict[str, float]
    timings_s: dict[str, float]
    path: str
    slide: SlideInfo | None
    provenance: dict[str, Any]
    source_url: str | None = None
    dicom: dict[str, str] | None = None
    roi: str | None = None
    """As well-known text, in level-0 pixels."""
    in_training_set: bool | None = None
    """Whether the model was trained on this slide; None if the model does not list its training slides."""

    @model_validator(mode="after")
    def _check_findings(self) -> Self:
        if missing := [key for key in _REQUIRED_FINDINGS if key not in self.model_fields_set]:
            raise ValueError(f"missing field `{missing[0]}`")
        if not (self.score is not None and 0 <= self.score <= 1 if self.status == "ok" else self.score is None):
            raise ValueError(f"status {self.status!r} contradicts score {self.score!r}")
        return self


def write_record(directory: Path, record: ResultRecord) -> None:
    """Write `record` to result.json in `directory`."""
    # Pydantic's own encoder rejects the lone surrogates in file names that are not UTF-8.
    values = {"format": record.format, "name": record.name, **record.model_dump()}
    (directory / RECORD_FILE).write_text(json.dumps(values, indent=2, allow_nan=False) + "\n")


def read_record(directory: Path) -> ResultRecord:
    """Read result.json in `directory`. Raises `InputError` if it is missing, invalid or of a newer format."""
    path = directory / RECORD_FILE
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read the result: {error.strerror}; analyse the slide first") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}; analyse the slide again") from error
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise InputError(f"{path}: not a gpudcis result, as it has no format number; analyse the slide again")
    if values["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: format {values['format']} is newer than supported ({FORMAT_VERSION}); upgrade gpudcis"
        )
    try:
        return ResultRecord.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise InputError(f"{path}: invalid result ({cause}); analyse the slide again") from error


def read_summary_row(directory: Path) -> SummaryRow:
    """Return the worklist row of the result in `directory`. Raises `InputError` as `read_record` does."""
    record = read_record(Path(directory))
    model_digest = record.provenance.get("model_digest")
    return SummaryRow.model_validate({**dict(record), "slide": record.name, "model_digest": model_digest})


def iterate_records(root: Path) -> Iterator[tuple[Path, ResultRecord]]:
    """Yield each directory below `root` that holds a valid result, with its record. Hidden directories are skipped."""
    for directory, subdirectories, files in root.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if RECORD_FILE in files:
            with suppress(InputError):
                yield directory, read_record(directory)
