import hashlib
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import shapely
from shapely import box

from gpudcis.config.output import OutputSettings
from gpudcis.report import write_result
from gpudcis.reviews import ReviewEvent, ReviewStore, read_reviewed_slides, replay_events
from gpudcis.reviews.store import ReviewStoreError
from tests.report.samples import SLIDE, make_result

DUCT = box(100, 100, 300, 300)


def make_decision(outline, label, author="ann", drawn=False):
    return ReviewEvent("decision", author, outline, label, drawn)


def get_labels(*events):
    return [decision.label for decision in replay_events(events).decisions]


def test_events_round_trip_and_reading_creates_no_file(tmp_path):
    store = ReviewStore(tmp_path)
    assert (store.read_events("a"), store.read_revisions(), list(tmp_path.iterdir())) == ([], {}, [])
    events = [make_decision(DUCT - box(150, 150, 160.25, 160), "dcis"), ReviewEvent("comment", "é'; --", text="<b>\n")]
    expected = [store.append_event("a", SLIDE, event) for event in events]
    assert ReviewStore(tmp_path).read_events("a") == expected
    assert (store.read_events("b"), store.read_slides()) == ([], {"a": SLIDE})


def test_undo_cancels_only_the_authors_own_events(tmp_path):
    store = ReviewStore(tmp_path)
    for label, author in (("dcis", "ann"), ("benign", "ann"), ("invasive", "bo")):
        store.append_event("a", SLIDE, make_decision(DUCT, label, author))
    assert [store.undo_last_event("a", "ann").label for _ in range(2)] == ["benign", "dcis"]
    assert store.undo_last_event("a", "ann") is None
    assert [event.label for event in store.read_events("a")] == ["invasive"]


def test_concurrent_writers_lose_nothing(tmp_path):
    def append_comments(author):
        for number in range(10):
            ReviewStore(tmp_path).append_event("a", SLIDE, ReviewEvent("comment", author, text=str(number)))
            ReviewStore(tmp_path).read_events("a")

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(append_comments, "abcd"))
    assert len({(event.author, event.text) for event in ReviewStore(tmp_path).read_events("a")}) == 40


def test_kill_during_a_transaction_keeps_the_committed_events(tmp_path):
    store = ReviewStore(tmp_path)
    expected = [store.append_event("a", SLIDE, make_decision(DUCT, "dcis"))]
    script = (
        "import os, sqlite3, sys; connection = sqlite3.connect(sys.argv[1]);"
        "connection.execute('PRAGMA cache_size = 1');"
        "connection.execute('UPDATE events SET text = hex(zeroblob(1000000))'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, store.path], check=False).returncode == -signal.SIGKILL
    assert store.read_events("a") == expected


@pytest.mark.parametrize(
    ("statement", "cause"), [("PRAGMA user_version = 2", "upgrade"), ("PRAGMA application_id = 0", "not a gpudcis")]
)
def test_other_formats_are_refused_unchanged(tmp_path, statement, cause):
    store = ReviewStore(tmp_path)
    store.append_event("a", SLIDE, make_decision(DUCT, "dcis"))
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute(statement)
    content = store.path.read_bytes()
    with pytest.raises(ReviewStoreError, match=cause):
        store.append_event("a", SLIDE, make_decision(DUCT, "benign"))
    assert store.path.read_bytes() == content


def test_latest_decision_on_a_lesion_applies_and_disagreement_is_kept():
    shifted = shapely.affinity.translate(DUCT, 20, 10)
    first, second = make_decision(DUCT, "dcis"), make_decision(shifted, "benign", "bo")
    (decision,) = replay_events([first, second]).decisions
    assert (decision.label, decision.author, decision.overruled) == ("benign", "bo", (("ann", "dcis"),))
    assert replay_events([first, second, make_decision(DUCT, "benign")]).decisions[0].overruled == ()
    assert get_labels(first, make_decision(DUCT, None)) == []


def test_drawing_is_not_erased_by_a_decision_on_the_surrounding_region():
    focus = box(110, 110, 140, 140)
    assert get_labels(make_decision(focus, "dcis", drawn=True), make_decision(DUCT, "benign")) == ["dcis", "benign"]
    assert get_labels(make_decision(focus, "dcis"), make_decision(DUCT, "invasive", drawn=True)) == ["dcis", "invasive"]


def test_decision_on_a_region_replaces_nested_ones_only_from_another_model():
    duct, area = make_decision(box(110, 110, 140, 140), "dcis"), make_decision(DUCT, "invasive")
    assert get_labels(duct, area) == ["dcis", "invasive"]
    assert get_labels(duct, replace(area, result_key="another 0.5")) == ["invasive"]
    assert set(replay_events([area]).match_regions(np.array([duct.outline, area.outline]))) == {1}


def test_decisions_follow_geometry_to_the_regions_of_another_model():
    review = replay_events([make_decision(DUCT, "benign")])
    regions = [box(1000, 0, 1100, 100), box(110, 90, 310, 290), box(120, 120, 150, 150), box(100, 100, 900, 300)]
    assert set(review.match_regions(np.array(regions))) == {1}
    assert set(review.match_regions(np.array(regions[2:]))) == {0}


def test_decision_after_sign_off_reopens_the_slide():
    sign_off, comment = ReviewEvent("sign_off", "ann"), ReviewEvent("comment", "bo", text="Agreed.")
    assert replay_events([make_decision(DUCT, "dcis"), sign_off, comment]).sign_off == sign_off
    assert replay_events([sign_off, make_decision(DUCT, "dcis")]).sign_off is None


@pytest.mark.parametrize("stores_digest", [True, False])
def test_reviewed_slides_are_found_by_content_with_disjoint_labels(tmp_path, stores_digest):
    (path := tmp_path / "slide.svs").write_bytes(b"pixels")
    digest, output_directory = hashlib.sha256(b"pixels").hexdigest(), tmp_path / "out"
    for name, slide_digest in (("reviewed", digest if stores_digest else None), ("other", "0" * 64)):
        result = make_result(path=path, pictures=None)
        write_result(result, output_directory / name, OutputSettings(), name=name, case="C1", slide_digest=slide_digest)
    for event in (make_decision(box(110, 110, 140, 140), "dcis", drawn=True), make_decision(DUCT, "benign")):
        ReviewStore(output_directory).append_event(digest, SLIDE, event)
    (slide,) = read_reviewed_slides(output_directory)
    assert (slide.name, slide.path, slide.case, slide.signed_off) == ("reviewed", path, "C1", False)
    assert [(each.label, each.outline.area) for each in slide.decisions] == [("dcis", 900), ("benign", 40_000 - 900)]
