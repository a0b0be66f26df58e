"""Format 1 of result.json and metrics.json, as release 0.1.0 wrote them, and of the review store."""

import json
from pathlib import Path

from gpudcis.evaluation.schema import EvaluationRecord
from gpudcis.evaluation.summary import build_table
from gpudcis.report import load_result
from gpudcis.report.schema import read_record
from gpudcis.reviews import ReviewStore, replay_events

FIXTURES = Path(__file__).parent / "v1"


def test_metrics_load_with_every_stored_value():
    content = (FIXTURES / "metrics.json").read_bytes()
    record = EvaluationRecord.model_validate_json(content)
    assert record.model_dump(mode="json", exclude_unset=True) == json.loads(content)
    assert build_table(record)[1][1] == "0.750 (0.000 to 1.000)"


def test_result_loads_with_every_stored_value():
    directory = FIXTURES / "result"
    stored = json.loads((directory / "result.json").read_bytes())
    assert read_record(directory).model_dump(mode="json", exclude_unset=True) == stored
    result = load_result(directory)
    assert (result.score, result.flagged, result.invasive_flagged) == (0.9, True, True)
    assert result.regions[0].outline.bounds == (400, 400, 1000, 1000)
    assert result.pictures.tissue.shape == (375, 500)


def test_review_store_loads_with_every_event():
    store = ReviewStore(FIXTURES / "reviews")
    ((digest, info),) = store.read_slides().items()
    review = replay_events(store.read_events(digest))
    decisions = [(each.label, each.author, each.drawn, each.outline.bounds) for each in review.decisions]
    assert decisions == [("dcis", "first", False, (400, 400, 1000, 1000)), ("invasive", "second", True, (0, 0, 50, 50))]
    assert (info.mpp, review.comments[0].text) == ((0.5, 0.5), "Cribriform.")
    assert review.sign_off.created_at.isoformat() == "2027-01-08T09:00:00+00:00"
