"""A row of an inbox's manifest must not label other slide content that later takes its path."""

import shutil

import pytest

from gpudcis.batch import runner
from gpudcis.batch.discovery.directory_watcher import DirectoryWatcher
from gpudcis.config.batch import BatchSettings

MANIFEST = "slide,patient,case,block,mpp\n1.svs,P1,C1,A,0.25\n"


@pytest.fixture
def poll_inbox(harness, run_batch, monkeypatch):
    """Processes one poll of a new watcher, as after a restart, and returns the identifiers of 1.svs."""

    def poll_inbox():
        watcher = DirectoryWatcher(harness.inbox, harness.output_directory, BatchSettings(), {})
        with monkeypatch.context() as patch:
            patch.setattr(watcher, "_get_wait_reason", lambda _: None)
            watcher.poll()
            patch.setattr(runner, "collect_slides", lambda *_: list(iter(watcher.pop_ready_slide, None)))
            run_batch()
        return [harness.read_summary()["1.svs"][key] for key in ("patient", "case", "block")]

    (harness.inbox / "m.csv").write_text(MANIFEST)
    harness.write_slide("1.svs", score=0.9)
    return poll_inbox


@pytest.mark.parametrize("script", [{"score": 0.1}, {"error": "is truncated"}])
def test_row_labels_new_content_only_after_it_changes(harness, poll_inbox, script):
    assert poll_inbox() == ["P1", "C1", "A"]
    harness.write_slide("1.svs", **script)
    assert poll_inbox() == ["", "", ""]
    (harness.inbox / "m.csv").write_text(MANIFEST + "2.svs,P3,C3,A,\n")
    assert poll_inbox() == ["", "", ""]
    assert [call["mpp"] for call in harness.read_calls()] == [0.25, None]
    (harness.inbox / "m.csv").write_text(MANIFEST.replace("P1,C1", "P2,C2"))
    assert poll_inbox() == ["P2", "C2", "A"]
    assert sorted(row["patient"] for row in harness.read_summary().values()) == ["P1", "P2"]


@pytest.mark.parametrize(("score", "expected"), [(0.9, ["P1", "C1", "A"]), (0.1, ["", "", ""])])
def test_binding_outlives_deleted_result(harness, poll_inbox, score, expected):
    poll_inbox()
    shutil.rmtree(harness.output_directory / "1.svs")
    harness.write_slide("1.svs", score=score)
    assert poll_inbox() == expected


def test_row_that_run_applied_is_stale_until_run_applies_it_again(harness, run_batch, poll_inbox):
    run_batch(harness.inbox / "m.csv")
    harness.write_slide("1.svs", score=0.1)
    assert poll_inbox() == ["", "", ""]
    run_batch(harness.inbox / "m.csv")
    assert poll_inbox() == ["P1", "C1", "A"]
