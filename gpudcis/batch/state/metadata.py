"""The metadata file of a result directory (`.receipt.json`): what the result was made from, and its files."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from gpudcis.batch.fingerprints import compute_key
from gpudcis.errors import InputError
from gpudcis.slides.discovery import RESULT_MARKER_NAME

FORMAT_VERSION = 1
FILE_NAME = RESULT_MARKER_NAME


class ResultMetadata(BaseModel):
    """The inputs and the files of one result. See `RunConfig` for the keys."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    source: str
    fingerprint: str
    slide_digest: Annotated[str | None, Field(alias="sha256")]
    """See `compute_slide_digest`. None if the files could not be read."""
    analysis_key: str
    report_key: str
    failed: bool
    file_sizes: Annotated[dict[str, int], Field(alias="files")]
    # Release 0.1.0 wrote none of the following fields.
    file_digests: dict[str, str] = {}
    """The SHA-256 of each generated file."""
    part_digests: tuple[str, ...] = ()
    """The SHA-256 of each file of the slide."""
    mpp: float | None = None
    """The pixel size (µm) that a manifest gave."""
    result_id: str | None = None

    @property
    def result_key(self) -> str:
        """The value of `RunConfig.compute_result_key` when the result was written."""
        return compute_key(self.fingerprint, self.analysis_key, self.report_key)

    def get_id(self) -> str:
        """Return an identifier that changes whenever the result is written again."""
        return self.result_id or self.result_key


def write_metadata(directory: Path, metadata: ResultMetadata) -> None:
    """Write the metadata file of `directory`."""
    # Pydantic's own JSON codec rejects the surrogates in file names that are not UTF-8.
    (directory / FILE_NAME).write_text(json.dumps({"format": FORMAT_VERSION, **metadata.model_dump()}, indent=2) + "\n")


def read_metadata(directory: Path) -> ResultMetadata | None:
    """Return the metadata of `directory`, or None if it is absent or invalid. Raises `InputError` if it is newer."""
    try:
        values = json.loads((directory / FILE_NAME).read_bytes())
        check_format_version(directory, values["format"], FORMAT_VERSION)
        return ResultMetadata.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `InputError` if the `version` that is stored at `path` exceeds `max_version`."""
    if version > max_version:
        raise InputError(
            f"{path}: format {version} is from a newer release (this one reads up to {max_version}); "
            "upgrade gpudcis or use another output directory"
        )
