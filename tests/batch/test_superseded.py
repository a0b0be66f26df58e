"""Scanners reuse names: a result of other slide content is kept, and is never mixed with the new one."""

import hashlib
import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from gpudcis.batch.state.catalog import find_slide_file, read_summary_rows
from gpudcis.errors import InputError
from gpudcis.slides.digest import compute_slide_digest
from tests.batch import fakes


def get_rows(harness):
    return {row.slide: row for row in read_summary_rows(harness.output_directory)}


def get_superseded_name(path):
    return f"{path.name}.superseded-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"


@pytest.mark.parametrize("second_path", ["tue/1.tif", "mon/1.tif"])
@pytest.mark.parametrize(("script", "status"), [({"score": 0.1}, "ok"), ({"error": "is truncated"}, "failed")])
def test_other_content_supersedes_result_with_its_notes_and_patient(harness, run_batch, second_path, script, status):
    first = harness.write_slide("mon/1.tif", score=0.9)
    (harness.inbox / "mon/m.csv").write_text("slide,patient,case,block\n1.tif,P1,C1,A\n")
    run_batch(harness.inbox / "mon/m.csv")
    (harness.output_directory / "1.tif/notes.txt").write_text("first patient")
    kept_name = get_superseded_name(first)
    shutil.rmtree(first.parent)

    second = harness.write_slide(second_path, **script)
    run_batch(second.parent)

    current, kept = harness.read_result("1.tif"), harness.read_result(kept_name)
    assert [current[key] for key in ("status", "patient", "case")] == [status, None, None]
    assert current["slide_digest"] == hashlib.sha256(second.read_bytes()).hexdigest()
    assert [kept[key] for key in ("flagged", "patient", "case", "block")] == [True, "P1", "C1", "A"]
    assert [path.parent.name for path in harness.output_directory.rglob("notes.txt")] == [kept_name]
    assert [harness.read_summary()[kept_name][key] for key in ("flagged", "superseded_by")] == ["true", "1.tif"]
    assert kept_name in (harness.output_directory / "index.html").read_text()
    assert find_slide_file(harness.output_directory / "1.tif") == second
    assert find_slide_file(harness.output_directory / kept_name) is None


def test_returning_slide_gets_its_result_and_notes_back(harness, run_batch):
    run_batch(harness.write_slide("1.tif", score=0.9))
    (harness.output_directory / "1.tif/notes.txt").write_text("first patient")
    run_batch(harness.write_slide("1.tif", error="is truncated"))
    run_batch(harness.write_slide("1.tif", score=0.9))
    assert harness.read_statuses() == {"1.tif": "ok"}
    assert (harness.output_directory / "1.tif/notes.txt").read_text() == "first patient"
    assert len(harness.read_calls()) == 2


def test_every_version_is_kept(harness, run_batch):
    for score in (0.9, 0.8, 0.1, 0.8):
        run_batch(harness.write_slide("1.tif", score=score))
    rows = get_rows(harness)
    assert sorted(row.score for row in rows.values()) == [0.1, 0.8, 0.9]
    assert rows["1.tif"].score == 0.8


def test_missing_slide_of_another_patient_does_not_hide_result(harness, run_batch):
    path = harness.write_slide("1.tif", score=0.9)
    for patient in ("P1", "P2"):
        (harness.inbox / "m.csv").write_text(f"slide,patient\n1.tif,{patient}\n")
        run_batch(harness.inbox / "m.csv")
        path.unlink(missing_ok=True)
    assert {(row.patient, row.status, row.flagged) for row in get_rows(harness).values()} == {
        ("P1", "ok", True),
        ("P2", "failed", None),
    }


def test_kill_at_any_rename_loses_neither_result(harness, run_batch, monkeypatch):
    rename = Path.rename
    for rename_count in itertools.count():
        harness.output_directory = harness.directory / f"out{rename_count}"
        run_batch(harness.write_slide("1.tif", score=0.9))
        remaining, completed = iter(range(rename_count)), False

        def rename_until_killed(*paths, remaining=remaining):
            return fakes.raise_error(KeyboardInterrupt()) if next(remaining, None) is None else rename(*paths)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "rename", rename_until_killed)
            completed = run_batch(harness.write_slide("1.tif", score=0.1))
        run_batch()
        assert {row.score: row.superseded_by for row in get_rows(harness).values()} == {0.9: "1.tif", 0.1: None}
        if completed:
            break
    assert rename_count > 2


def test_slide_whose_remaining_files_arrive_is_not_superseded(harness, run_batch):
    harness.write_slide("a.mrxs")
    for index in range(2):
        harness.write_slide(f"a/Data000{index}.dat", part=index)
        run_batch()
    assert list(get_rows(harness)) == ["a.mrxs"]
    assert len(harness.read_calls()) == 2


def test_concatenated_digest_of_release_0_1_identifies_same_slide(harness, run_batch):
    files = [harness.write_slide("a.mrxs"), harness.write_slide("a/Data0000.dat", part=0)]
    run_batch()
    path, old_digest = harness.output_directory / "a.mrxs/.receipt.json", hashlib.sha256()
    for file in files:
        old_digest.update(file.read_bytes())
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sha256": old_digest.hexdigest(), "part_digests": []}))
    files[0].touch()
    run_batch()
    assert {name: row.slide_digest for name, row in get_rows(harness).items()} == {"a.mrxs": old_digest.hexdigest()}
    assert len(harness.read_calls()) == 1


def test_slide_digest_ignores_names_and_order_of_files(harness):
    for stem, parts in (("a", (1, 2)), ("b", (2, 1)), ("c", (1, 3))):
        harness.write_slide(f"{stem}.mrxs")
        for index, part in enumerate(parts):
            harness.write_slide(f"{stem}/Data{index}.dat", part=part)
    first, second, third = (compute_slide_digest(harness.inbox / f"{stem}.mrxs") for stem in "abc")
    assert first == second != third


@pytest.mark.parametrize("scores", [[0.9], [0.9, 0.1]])
def test_roi_run_does_not_replace_whole_slide_result(harness, run_batch, scores):
    for score in scores:
        run_batch(harness.write_slide("1.tif", score=score))
    if len(scores) > 1:  # Only the superseded result remains, which the returning slide could reclaim.
        shutil.rmtree(harness.output_directory / "1.tif")
    (roi_path := harness.directory / "roi.geojson").write_text("{}")
    with pytest.raises(InputError, match=r"1\.tif.*whole-slide result.*--roi"):
        run_batch(harness.write_slide("1.tif", score=0.9), roi=roi_path)
    assert [(row.score, row.flagged) for row in get_rows(harness).values()] == [(0.9, True)]
    assert run_batch(harness.write_slide("2.tif"), roi=roi_path).counts["ok"] == 1
