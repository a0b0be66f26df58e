"""The reviewed slides of an output directory, as labels for training."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gpudcis.report.schema import ResultRecord, iterate_records
from gpudcis.reviews.state import Decision, replay_events
from gpudcis.reviews.store import ReviewStore
from gpudcis.slides.digest import compute_slide_digest
from gpudcis.slides.info import SlideInfo


@dataclass(frozen=True)
class ReviewedSlide:
    """A slide with at least one decision in effect."""

    name: str
    """Its result directory, relative to the output directory."""
    path: Path
    """Where the slide was when it was analysed. The file may since have been removed or replaced."""
    slide: SlideInfo
    slide_digest: str
    patient: str | None
    case: str | None
    signed_off: bool
    decisions: list[Decision]
    """Their outlines do not overlap. Tissue outside them has no label, even on a slide that is signed off."""


def read_reviewed_slides(output_directory: Path) -> list[ReviewedSlide]:
    """Return each slide that has decisions and a result below `output_directory`, once, in order of name.

    Raises `ReviewStoreError` if the store cannot be read.
    """
    store = ReviewStore(output_directory)
    infos = store.read_slides()
    sizes = {(info.width, info.height) for info in infos.values()}
    slides: dict[str, ReviewedSlide] = {}
    for directory, record in iterate_records(Path(output_directory)):
        if record.slide is None or (record.slide.width, record.slide.height) not in sizes:
            continue
        digest = _get_slide_digest(record)
        if digest is None or digest not in infos or (digest in slides and slides[digest].path.exists()):
            continue
        review = replay_events(store.read_events(digest))
        pairs = zip(review.decisions, review.compute_exclusive_outlines(), strict=True)
        if decisions := [replace(decision, outline=outline) for decision, outline in pairs if outline.area]:
            name, is_signed_off = directory.relative_to(output_directory).as_posix(), review.sign_off is not None
            slides[digest] = ReviewedSlide(
                name, Path(record.path), record.slide, digest, record.patient, record.case, is_signed_off, decisions
            )
    return sorted(slides.values(), key=lambda slide: slide.name)


def _get_slide_digest(record: ResultRecord) -> str | None:
    """Return the stored digest; a result of release 0.1.0 has none, so its slide is hashed."""
    with suppress(OSError):
        return record.slide_digest or compute_slide_digest(Path(record.path))
    return None
