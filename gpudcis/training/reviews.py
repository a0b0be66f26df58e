"""Reviewers' decisions as training input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gpudcis.annotations import Annotation, qupath
from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry
from gpudcis.reviews import ReviewedSlide, read_reviewed_slides
from gpudcis.training.cache import FeatureCache

_CLASS_BY_DECISION = {"dcis": "DCIS", "invasive": "Invasive", "benign": "Benign", "artefact": "Benign"}


class ReviewedEntries(NamedTuple):
    entries: list[ManifestEntry]
    """Each has its decisions as annotations and no slide label, so undecided regions are unlabelled."""
    unavailable_names: list[str]
    """The reviewed slides whose file is missing, or has been replaced by another slide."""
    unknown_patient_count: int
    """The entries that have neither a patient nor a case. Each is its own cross-validation group."""


@contextmanager
def open_reviewed_entries(results_directory: Path, cache: FeatureCache) -> Iterator[ReviewedEntries]:
    """Yield the reviewed slides of `results_directory`. Their annotation files exist until the block exits.

    Decisions on which reviewers disagree are omitted. Raises `InputError` if no slide with decisions is available.
    """
    slides = [
        replace(slide, decisions=decisions)
        for slide in (read_reviewed_slides(results_directory) if results_directory.is_dir() else [])
        if (decisions := [decision for decision in slide.decisions if not decision.overruled])
    ]
    if not slides:
        raise InputError(f"{results_directory}: contains no review decisions; make some with `gpudcis serve`")
    unavailable_names = [slide.name for slide in slides if not _is_available(slide, cache)]
    available_slides = [slide for slide in slides if slide.name not in unavailable_names]
    if not available_slides:
        raise InputError(
            f"{results_directory}: all {len(slides)} reviewed slide file(s) are missing or replaced; "
            f"restore them, starting with {slides[0].path}"
        )
    patient_by_case = {slide.case: slide.patient for slide in slides if slide.case and slide.patient}
    with TemporaryDirectory(prefix="gpudcis-") as directory:
        entries = []
        for slide in available_slides:
            path = Path(directory, f"{slide.slide_digest}.geojson")
            annotations = [Annotation(item.outline, _CLASS_BY_DECISION[item.label]) for item in slide.decisions]
            qupath.write_annotations(path, annotations, slide.slide)
            patient = slide.patient or patient_by_case.get(slide.case or "")
            group = f"patient {patient.casefold()}" if patient else f"case {slide.case or slide.slide_digest}"
            mpp = slide.slide.mpp[0] if slide.slide.mpp_source == "override" else None
            entries.append(ManifestEntry(slide.path, slide.name, None, group, mpp, path))
        yield ReviewedEntries(
            entries, unavailable_names, sum(not (slide.patient or slide.case) for slide in available_slides)
        )


def _is_available(slide: ReviewedSlide, cache: FeatureCache) -> bool:
    try:
        return cache.get_slide_digest(slide.path) == slide.slide_digest
    except FileNotFoundError:
        return False
    except OSError as error:
        raise InputError(f"{error.filename or slide.path}: {error.strerror}") from error
