"""What users edited, restricted or deleted in the output directory, and what they left beside it."""

import errno
import fcntl
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from gpudcis.batch.monitoring.events import JsonLinesHandler, attach_handler
from gpudcis.batch.state.store import ResultStore
from tests.batch import fakes


def find_text(directory, text):
    paths = filter(Path.is_file, directory.rglob("*"))
    return sorted(str(path.relative_to(directory)) for path in paths if text.encode() in path.read_bytes())


@pytest.mark.parametrize("new_class", ["Invasive carcinoma", "LCIS"], ids=["other size", "same size"])
def test_edited_outlines_stay_until_rewritten_and_are_then_kept_beside(harness, run_batch, new_class):
    harness.write_slide("a.svs")
    run_batch()
    path = harness.output_directory / "a.svs/regions.geojson"
    original = path.read_text()
    path.write_text(edited := original.replace('"DCIS"', f'"{new_class}"'))
    assert run_batch().skipped_count == 1
    assert path.read_text() == edited
    run_batch(threshold=0.6)
    assert path.read_text() == original
    path.write_text(edited + " ")
    run_batch(model=Path("other"))
    kept = {other.name: other.read_text() for other in path.parent.glob("*edited*")}
    assert kept == {"regions.edited.geojson": edited, "regions.edited-2.geojson": edited + " "}


@pytest.mark.parametrize("name", ["regions.csv", "report.html", "result.json"])
def test_any_edited_file_survives_rewrite(harness, run_batch, name):
    harness.write_slide("a.svs")
    run_batch()
    with (harness.output_directory / "a.svs" / name).open("a") as file:
        file.write("checked by hand")
    run_batch(threshold=0.6)
    assert find_text(harness.output_directory, "checked by hand") == [f"a.svs/{name.replace('.', '.edited.')}"]
    assert list(harness.read_summary()) == ["a.svs"]


def test_user_directory_with_slide_name_loses_no_file(harness, run_batch):
    (harness.output_directory / "a.svs").mkdir(parents=True)
    (harness.output_directory / "a.svs/report.html").write_text("my report")
    run_batch(harness.write_slide("a.svs"))
    assert find_text(harness.output_directory, "my report") == ["a.svs/report.edited.html"]


def test_unrelated_files_in_output_directory_stay(harness, run_batch):
    files = {"index.html": "<title>Intranet</title>", "summary.csv": "slide,patient,stain\n", "reviews.sqlite": "db"}
    (harness.output_directory / ".gpudcis/drafts/@eaDir").mkdir(parents=True)
    files |= {".gpudcis/drafts/.DS_Store": "x", ".gpudcis/drafts/Thumbs.db": "x", f".gpudcis/drafts/{'0' * 32}": "x"}
    for name, text in files.items():
        (harness.output_directory / name).write_text(text)
    for name in ("a.svs", "b.svs"):
        assert run_batch(harness.write_slide(name)).worklist_name == "gpudcis-index.html"
    assert {name: (harness.output_directory / name).read_text() for name in files} == files
    assert set(harness.read_summary("gpudcis-summary.csv")) == {"a.svs", "b.svs"}


@pytest.mark.parametrize("is_state_lost", [False, True])
def test_edited_summary_is_kept_beside_current_one(harness, run_batch, is_state_lost):
    run_batch(harness.write_slide("a.svs"))
    path = harness.output_directory / "summary.csv"
    path.write_text("".join(f"{line},my_notes\n" for line in path.read_text().splitlines()))
    if is_state_lost:
        shutil.rmtree(harness.output_directory / ".gpudcis")
    run_batch(harness.write_slide("b.svs"))
    assert find_text(harness.output_directory, "my_notes") == ["summary.edited.csv"]
    assert set(harness.read_summary()) == {"a.svs", "b.svs"}
    assert sorted(path.name for path in harness.output_directory.glob("*.html")) == ["index.html"]


@pytest.mark.parametrize("score", [0.7, 0.1], ids=["same slide", "other slide"])
def test_rerun_keeps_permissions(harness, run_batch, score):
    run_batch(harness.write_slide("x/a.svs", score=0.7).parents[1])
    for path in harness.output_directory.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    harness.write_slide("x/a.svs", score=score)
    run_batch(threshold=0.6, output={"formats": ["asap"]})
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in harness.output_directory.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("change", ["none", "threshold", "model", "timestamp"])
def test_rerun_without_manifest_keeps_its_details(harness, run_batch, change):
    path = harness.write_slide("a.svs")
    (harness.inbox / "m.csv").write_text("slide,patient,case,block,mpp\na.svs,P1,C1,B1,0.25\n")
    run_batch(harness.inbox / "m.csv")
    if change == "timestamp":
        os.utime(path, (1, 1))
    options = {"threshold": {"threshold": 0.6}, "model": {"model": Path("other")}}.get(change, {})
    assert [run_batch(**options).skipped_count for _ in range(2)] == [change == "none", 1]
    for record in (harness.read_result("a.svs"), harness.read_summary()["a.svs"]):
        assert [record[key] for key in ("patient", "case", "block")] == ["P1", "C1", "B1"]
    assert [call["mpp"] for call in harness.read_calls()] == [0.25] * (1 + (change == "model"))


def test_deleted_or_corrected_patient_leaves_no_trace_and_is_never_logged(harness, run_batch, capsys):
    for name in "abc":
        harness.write_slide(f"{name}.svs", **({"error": "is truncated"} if name == "c" else {}))
    manifest = harness.inbox / "m.csv"
    manifest.write_text("slide,patient,case\na.svs,Secret A,Secret 1\nb.svs,Secret B,\nc.svs,Secret C,\n")
    with attach_handler(JsonLinesHandler()):
        run_batch(manifest)
        run_batch(manifest)
    log = capsys.readouterr().err
    assert {"finished", "failed_before"} <= {json.loads(line)["event"] for line in log.splitlines()}
    assert "Secret" not in log
    for name in ("a.svs", "c.svs"):
        shutil.rmtree(harness.output_directory / name)
    manifest.write_text("slide,patient\nb.svs,Corrected\n")
    run_batch(manifest)
    assert find_text(harness.output_directory, "Secret") == find_text(harness.output_directory, "a.svs") == []


@pytest.mark.parametrize("damage", ["deleted", "truncated", "outdated"])
def test_worklist_is_rebuilt_from_result_directories(harness, run_batch, damage):
    journal_path = harness.output_directory / ".gpudcis/ledger.jsonl"
    harness.write_slide("x/a.svs", score=0.9)
    run_batch()
    first_journal = journal_path.read_bytes()
    harness.write_slide("x/a.svs", score=0.8)
    harness.write_slide("b.svs", error="is truncated")
    run_batch(model=Path("other"), threshold=0.6)
    expected = harness.read_summary()
    assert {row["model_digest"] for row in expected.values()} >= {"bundled", "other"}
    journal_path.write_bytes({"outdated": first_journal}.get(damage, first_journal[:60]))
    if damage == "deleted":
        shutil.rmtree(journal_path.parent)
    shutil.rmtree(harness.inbox)
    run_batch(harness.write_slide("c.svs"))
    assert {name: row for name, row in harness.read_summary().items() if name != "c.svs"} == expected


def test_smb_reports_held_lock_as_eacces(tmp_path, monkeypatch):
    store = ResultStore(tmp_path)
    monkeypatch.setattr(fcntl, "flock", lambda *_: fakes.raise_error(OSError(errno.EACCES, "Permission denied")))
    assert not store.try_lock()
    assert store.is_locked()
    store.unlock()


def test_many_missing_slides_need_no_worker_and_are_listed_for_one_run(harness, run_batch, monkeypatch):
    monkeypatch.setattr("gpudcis.batch.discovery.inputs._MAX_MISSING_WITH_DIRECTORY", 2)
    (harness.inbox / "m.csv").write_text("slide,patient\n" + "".join(f"{n}.svs,P{n}\n" for n in range(500)))
    assert run_batch(harness.inbox / "m.csv").counts["failed"] == 500
    assert len(harness.read_calls()) == 2
    assert harness.read_summary()["499.svs"]["patient"] == "P499"
    assert "no such file" in harness.read_summary()["499.svs"]["error"]
    run_batch(harness.write_slide("499.svs"))
    assert harness.read_statuses() == {"0.svs": "failed", "1.svs": "failed", "499.svs": "ok"}
