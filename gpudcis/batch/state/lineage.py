"""Decides whether a stored result belongs to the slide that now has its name. Scanners reuse file names."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpudcis.batch.jobs import SlideInput, Specimen
from gpudcis.batch.state.metadata import ResultMetadata, read_metadata
from gpudcis.errors import InputError
from gpudcis.report import SummaryRow, read_summary_row
from gpudcis.slides.digest import combine_digests

_SUPERSEDED_NAME = re.compile(r"(.+)\.superseded-[0-9a-f]{8}(?:-\d+)?", re.DOTALL)


def build_superseded_name(name: str, slide_digest: str) -> str:
    """Return the name under which the result of the content `slide_digest` is kept when another slide takes `name`."""
    return f"{name}.superseded-{slide_digest[:8]}"


def parse_superseded_name(name: str) -> str | None:
    """Return the original name of a superseded result, or None if `name` is an ordinary name."""
    match = _SUPERSEDED_NAME.fullmatch(name)
    return match[1] if match else None


def find_previous_result(output_directory: Path, slide: SlideInput, file_digests: Sequence[str]) -> str | None:
    """Return the name of the current or superseded result of the same slide, if there is one.

    `file_digests` are those of the slide's files, and empty if the files could not be read.
    """
    if not (metadata := read_metadata(output_directory / slide.name)):
        return None
    if metadata.fingerprint == slide.fingerprint and metadata.source == slide.source:
        return slide.name
    if not file_digests:
        # A slide that is unavailable has not been replaced, unless a manifest assigns its name to another patient.
        patient = read_specimen(output_directory / slide.name).patient
        is_unavailable = slide.error or not os.path.lexists(slide.path)
        is_same_patient = not (patient and slide.specimen.patient) or patient == slide.specimen.patient
        return slide.name if is_unavailable and metadata.source == slide.source and is_same_patient else None
    # A proper subset is a slide whose remaining files have arrived since.
    is_subset = bool(metadata.part_digests) and set(metadata.part_digests) < set(file_digests)
    if is_subset or has_same_content(metadata, slide.files, file_digests):
        return slide.name
    name = build_superseded_name(slide.name, combine_digests(file_digests))
    superseded = read_metadata(output_directory / name)
    return name if superseded and has_same_content(superseded, slide.files, file_digests) else None


def has_same_content(metadata: ResultMetadata, files: Sequence[Path], file_digests: Sequence[str]) -> bool:
    """Return whether `metadata` describes exactly `files`, whose digests are `file_digests`."""
    if metadata.part_digests:
        return sorted(metadata.part_digests) == sorted(file_digests)
    if len(file_digests) < 2 or not metadata.slide_digest:
        return [metadata.slide_digest] == list(file_digests)
    digest = hashlib.sha256()  # Release 0.1.0 hashed the concatenation of the files.
    try:
        for path in filter(Path.is_file, files):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    except OSError:
        return False
    return digest.hexdigest() == metadata.slide_digest


def inherit_details(slide: SlideInput, metadata: ResultMetadata, stored: Specimen) -> SlideInput:
    """Return `slide` with the specimen identifiers and the pixel size that only an earlier manifest gave for it."""
    specimen = slide.specimen
    if specimen.patient is None or stored.patient in (None, specimen.patient):
        specimen = Specimen(*(new or old for new, old in zip(specimen, stored, strict=True)))
    return replace(slide, specimen=specimen, mpp=metadata.mpp if slide.inherits_mpp else slide.mpp)


def get_specimen(row: SummaryRow) -> Specimen:
    """Return the specimen identifiers of `row`."""
    return Specimen(row.patient, row.case, row.block)


def read_specimen(directory: Path) -> Specimen:
    """Return the specimen identifiers of the result in `directory`; they are None if it cannot be read."""
    try:
        return get_specimen(read_summary_row(directory))
    except InputError:
        return Specimen()
