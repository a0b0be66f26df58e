"""What a rerun skips, writes again and analyses again. The worker's job runs in this process."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from gpudcis.batch.scheduler import Scheduler
from gpudcis.batch.state.store import ResultStore
from gpudcis.errors import InputError
from gpudcis.slides.digest import compute_slide_digest
from tests.batch import fakes


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("change", [{"model": Path("other")}, {"mpp": 0.25}, {"reading": {"decoder": "openslide"}}])
def test_changed_model_mpp_or_setting_requires_analysis(harness, run_batch, change):
    harness.write_slide("a.svs")
    run_batch()
    assert run_batch(**change).skipped_count == 0
    assert run_batch(**change).skipped_count == 1
    assert len(harness.read_calls()) == 2


def test_batch_settings_do_not_invalidate_results(harness, run_batch):
    harness.write_slide("a.svs")
    run_batch()
    assert run_batch(batch={"attempts": 7}).skipped_count == 1


def test_changed_threshold_or_format_reuses_regions(harness, run_batch):
    harness.write_slide("a.svs", score=0.7)
    run_batch()
    outlines = (harness.output_directory / "a.svs/regions.geojson").read_text()
    run_batch(threshold=0.8, output={"formats": ["asap"]})
    assert [harness.read_result("a.svs")[key] for key in ("score", "threshold", "flagged")] == [0.7, 0.8, False]
    assert harness.read_summary()["a.svs"]["flagged"] == "false"
    assert '"Benign"' in (harness.output_directory / "a.svs/regions.geojson").read_text()
    assert (harness.output_directory / "a.svs/regions.asap.xml").exists()
    run_batch()
    assert (harness.output_directory / "a.svs/regions.geojson").read_text() == outlines
    assert not (harness.output_directory / "a.svs/regions.asap.xml").exists()
    assert len(harness.read_calls()) == 1


def test_changed_content_with_same_size_and_mtime_is_analysed(harness, run_batch):
    before = harness.write_slide("a.svs", score=0.7).stat()
    run_batch()
    os.utime(harness.write_slide("a.svs", score=0.1), ns=(before.st_atime_ns, before.st_mtime_ns))
    run_batch()
    assert harness.read_result("a.svs")["score"] == 0.1


def test_changed_companion_file_is_analysed(harness, run_batch):
    harness.write_slide("a.mrxs")
    harness.write_slide("a/Data0000.dat", part=1)
    run_batch()
    harness.write_slide("a/Data0000.dat", part=2)
    run_batch()
    assert len(harness.read_calls()) == 2


def test_copied_slide_reuses_regions(harness, run_batch):
    harness.write_slide("a.svs")
    run_batch()
    run_batch(copy := shutil.copytree(harness.inbox, harness.directory / "copy"))
    assert len(harness.read_calls()) == 1
    assert harness.read_result("a.svs")["path"] == str(copy / "a.svs")


def test_run_refuses_name_of_another_existing_slide(harness, run_batch):
    run_batch(harness.write_slide("x/s.svs", score=0.9))
    with pytest.raises(InputError, match="another slide"):
        run_batch(harness.write_slide("y/s.svs", score=0.1))
    assert harness.read_result("s.svs")["score"] == 0.9


def test_damaged_result_is_regenerated_and_user_files_are_kept(harness, run_batch):
    harness.write_slide("a.svs")
    run_batch()
    (harness.output_directory / "a.svs/regions.geojson").write_text("")
    (harness.output_directory / "a.svs/notes.txt").write_text("looked at")
    run_batch()
    assert "DCIS" in (harness.output_directory / "a.svs/regions.geojson").read_text()
    assert (harness.output_directory / "a.svs/notes.txt").read_text() == "looked at"


@pytest.mark.parametrize("fault", ["other model fails", "slide is missing"])
def test_failed_rerun_of_same_slide_keeps_successful_result(harness, run_batch, monkeypatch, fault):
    path = harness.write_slide("a.svs")
    run_batch(path)
    expected = read_files(harness.output_directory / "a.svs")
    with monkeypatch.context() as patch:
        patch.setattr(fakes, "read_script", lambda _: {"error": "cannot be decoded"})
        if fault == "slide is missing":
            path.unlink()
        assert [run_batch(path, model=Path("other")).counts["failed"] for _ in range(2)] == [1, 1]
    actual = read_files(harness.output_directory / "a.svs")
    assert b"cannot be decoded" in actual.pop("rerun-failed.txt")
    assert actual == expected
    assert [harness.read_summary()["a.svs"][key] for key in ("status", "flagged")] == ["failed", ""]
    assert run_batch(harness.write_slide("a.svs")).counts["ok"] == 1
    assert read_files(harness.output_directory / "a.svs").keys() == expected.keys()


def test_failed_slide_is_retried_only_after_change_or_request(harness, run_batch):
    harness.write_slide("a.svs", error="no pixel size")
    counts = []
    for options in ({}, {}, {"threshold": 0.1}, {"retry_failed": True}, {"mpp": 0.5}):
        run_batch(**options)
        counts.append(len(harness.read_calls()))
    assert counts == [1, 1, 1, 2, 3]


def test_lost_journal_repeats_no_analysis(harness, run_batch):
    harness.write_slide("a.svs")
    run_batch()
    shutil.rmtree(harness.output_directory / ".gpudcis")
    (harness.output_directory / "summary.csv").unlink()
    assert run_batch().skipped_count == 1
    assert harness.read_statuses() == {"a.svs": "ok"}


def test_worklist_spans_runs_and_drops_deleted_results(harness, run_batch):
    for name in ("a.svs", "b.svs"):
        run_batch(harness.write_slide(name))
    shutil.rmtree(harness.output_directory / "a.svs")
    run_batch(harness.write_slide("c.svs"))
    assert set(harness.read_summary()) == {"b.svs", "c.svs"}


def test_manifest_sets_mpp_and_patient(harness, run_batch):
    harness.write_slide("a.svs")
    harness.write_slide("b.svs")
    (harness.inbox / "m.csv").write_text("slide,patient,mpp\na.svs,P1,0.25\nb.svs,,\ngone.svs,P2,\n")
    run_batch(harness.inbox / "m.csv", mpp=0.5)
    assert [(call["mpp"], call["default_mpp"]) for call in harness.read_calls()[:2]] == [(0.25, None), (None, 0.5)]
    assert {name: row["patient"] for name, row in harness.read_summary().items()} == {
        "a.svs": "P1",
        "b.svs": "",
        "gone.svs": "P2",
    }
    assert harness.read_result("gone.svs")["status"] == "failed"


def test_result_of_companion_file_is_removed(harness, run_batch):
    harness.write_slide("a_1.jpg")
    run_batch()
    (harness.inbox / "a.vms").write_text("[Virtual Microscope Specimen]\nImageFile=a_1.jpg\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fakes, "read_script", lambda _: {})
        run_batch()
    assert harness.read_statuses() == {"a.vms": "ok"}
    assert not (harness.output_directory / "a_1.jpg").exists()


def test_slide_that_kills_instance_repeatedly_fails(harness, run_batch, monkeypatch):
    harness.write_slide("a.svs")
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "close", lambda _: None)
        patch.setattr(fakes.FakeDetector, "analyse", lambda *_, **__: fakes.raise_error(KeyboardInterrupt()))
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run_batch(batch={"attempts": 1})
    run_batch(batch={"attempts": 1})
    assert "killed 2 times" in harness.read_result("a.svs")["error"]


def test_full_disk_during_publication_loses_no_result(harness, run_batch, monkeypatch):
    harness.write_slide("a.svs")
    faults, publish = [OSError(errno.EDQUOT, "Disk quota exceeded")], ResultStore.publish_result
    monkeypatch.setattr(
        ResultStore,
        "publish_result",
        lambda *arguments: fakes.raise_error(faults.pop()) if faults else publish(*arguments),
    )
    assert run_batch(batch={"attempts": 1}).counts["ok"] == 1
    assert not faults


def test_unwritable_worklist_fails_run_after_all_slides(harness, run_batch):
    harness.write_slide("a.svs")
    (harness.output_directory / "summary.csv").mkdir(parents=True)
    with pytest.raises(InputError, match=r"summary\.csv"):
        run_batch()
    assert harness.read_result("a.svs")["status"] == "ok"


@pytest.mark.parametrize("script", [{}, {"error": "is truncated"}])
def test_non_utf8_name_gets_result(harness, run_batch, script):
    harness.write_slide(name := os.fsdecode("Müller.svs".encode("latin-1")), **script)
    run_batch()
    assert harness.read_result(name)["status"] == ("failed" if script else "ok")
    assert run_batch().skipped_count == len(harness.read_summary()) == 1


def test_region_of_interest_is_part_of_analysis_key(harness, run_batch):
    harness.write_slide("a.svs")
    (directory := harness.directory / "roi").mkdir()
    assert run_batch(roi=directory).counts["failed"] == 1
    assert "a.geojson" in harness.read_result("a.svs")["error"]
    skipped_counts = []
    for text, roi in (("1", directory), ("1", directory), ("2", directory), ("2", None)):
        (directory / "a.geojson").write_text(text)
        skipped_counts.append(run_batch(roi=roi).skipped_count)
    assert skipped_counts == [0, 1, 0, 0]
    assert ["a.geojson" in call.get("roi", "") for call in harness.read_calls()] == [True, True, False]


def test_result_records_whether_slide_was_in_training_set(harness, run_batch, monkeypatch):
    digests = frozenset([compute_slide_digest(harness.write_slide("a.svs", score=0.1))])
    harness.write_slide("b.svs", score=0.2)
    monkeypatch.setattr(fakes.FakeDetectorFactory, "inspect_model", lambda *_: fakes.ModelInfo("m", 0.5, digests))
    run_batch()
    assert [harness.read_result(name)["in_training_set"] for name in ("a.svs", "b.svs")] == [True, False]
