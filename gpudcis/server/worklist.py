"""The worklist by case, with each slide's review state."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from pydantic import BaseModel

from gpudcis.errors import GpudcisError
from gpudcis.report import SummaryRow
from gpudcis.report.schema import RECORD_FILE
from gpudcis.reviews import ReviewStore, replay_events
from gpudcis.server.catalog import Catalog
from gpudcis.server.findings import Measures, ReviewSummary, combine_measures, get_model_measures, summarise_review


class WorklistFilter(BaseModel):
    """The query parameters that select slides."""

    flagged: bool = False
    """Only slides with a flag of the model or a lesion marked by a reviewer."""
    unreviewed: bool = False
    """Only slides that are not signed off."""
    search: str = ""


@dataclass(frozen=True)
class WorklistSlide:
    """One row of the worklist."""

    id: str
    row: SummaryRow
    model_measures: Measures | None
    review: ReviewSummary

    @property
    def is_flagged(self) -> bool:
        """Whether the model or a reviewer found DCIS or invasive carcinoma."""
        return self.row.any_flagged or bool(self.review.measures and self.review.measures.has_lesions)

    @property
    def priority(self) -> tuple[bool, bool, bool, float, str]:
        """The sort key: failed, flagged, not fully analysed, the rest; in each, by the higher of the two scores."""
        row = self.row
        top_score = max(row.score or 0, row.invasive_score or 0)
        return row.status != "failed", not self.is_flagged, row.is_fully_analysed, -top_score, row.slide

    def matches_filter(self, selection: WorklistFilter) -> bool:
        """Whether `selection` includes this slide."""
        search, row = selection.search.strip().casefold(), self.row
        return (
            (self.is_flagged or not selection.flagged)
            and (self.review.status != "signed_off" or not selection.unreviewed)
            and any(search in (text or "").casefold() for text in (row.slide, row.patient, row.case, row.block))
        )


@dataclass(frozen=True)
class WorklistCase:
    """The slides of one case, else of one patient; a slide with neither is alone."""

    case: str | None
    patient: str | None
    slides: list[WorklistSlide]

    @cached_property
    def counted_slides(self) -> list[WorklistSlide]:
        """The slides in the totals: each content once, and none that a rescan within this case has superseded."""
        names = {slide.row.slide for slide in self.slides}
        current = [slide for slide in self.slides if slide.row.superseded_by not in names]
        return list({slide.row.slide_digest or slide.id: slide for slide in reversed(current)}.values())

    @property
    def model_measures(self) -> Measures | None:
        return combine_measures([slide.model_measures for slide in self.counted_slides])

    @property
    def reviewed_measures(self) -> Measures | None:
        return combine_measures([slide.review.measures for slide in self.counted_slides])

    @property
    def unanalysed_count(self) -> int:
        """The slides that the model's totals leave out, in whole or in part."""
        return sum(not slide.row.is_fully_analysed for slide in self.counted_slides)


class Worklist:
    """Joins the rows of `catalog` with the reviews in `store`."""

    def __init__(self, catalog: Catalog, store: ReviewStore) -> None:
        self._catalog, self._store = catalog, store
        self._slides: dict[str, tuple[int | None, WorklistSlide]] = {}

    def list_cases(self) -> list[WorklistCase]:
        """Return every case, in the order of its most urgent slide."""
        revisions = self._store.read_revisions()
        self._slides = slides = {
            slide_id: self._update_slide(slide_id, row, revisions.get(row.slide_digest or ""))
            for slide_id, row in self._catalog.read_rows().items()
        }
        ordered = sorted((slide for _, slide in slides.values()), key=lambda slide: slide.priority)
        patients_by_case: dict[str | None, set[str]] = defaultdict(set)
        for slide in ordered:
            patients_by_case[slide.row.case].update(filter(None, [slide.row.patient]))
        groups: dict[tuple[str | None, str | None, str | None], list[WorklistSlide]] = defaultdict(list)
        for slide in ordered:
            case, patient = slide.row.case, slide.row.patient
            # Patients who share a case number are never summed; otherwise a slide takes the patient of its case.
            if case and len(patients_by_case[case]) == 1:
                (patient,) = patients_by_case[case]
            groups[case, patient, None if case or patient else slide.id].append(slide)
        return [WorklistCase(case, patient, group) for (case, patient, _), group in groups.items()]

    def read_analysis_time(self, slide: WorklistSlide) -> datetime | None:
        """Return when the slide's result was written, in the server's time zone; None if it has no result."""
        with suppress(OSError):
            return datetime.fromtimestamp(
                (self._catalog.output_directory / slide.row.slide / RECORD_FILE).stat().st_mtime
            )
        return None

    def _update_slide(self, slide_id: str, row: SummaryRow, revision: int | None) -> tuple[int | None, WorklistSlide]:
        """Return the slide with the `revision` of its review, computed again only if that or its row has changed."""
        cached = self._slides.get(slide_id)
        if cached and cached[0] == revision and cached[1].row == row:
            return cached
        measures = get_model_measures(row)
        review = ReviewSummary("unreviewed", measures)
        if revision is not None:
            try:
                result = self._catalog.open_result(slide_id, keep_open=False)
                review = summarise_review(result, replay_events(self._store.read_events(result.slide_digest)))
            except GpudcisError:  # The viewer reports the cause.
                review, revision = ReviewSummary("in_progress", None), None
        return revision, WorklistSlide(slide_id, row, measures, review)
