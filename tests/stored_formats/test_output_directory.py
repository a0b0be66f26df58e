"""An output directory that release 0.1.0 wrote from generated slides. Never regenerate it. The command was:

    gpudcis run slides/manifest.csv -o output --config settings.yaml --device cpu --threshold 0.05

A copy has other timestamps, so `file-states.json` holds the size, mtime and ctime that each slide had. The model is
identified by its digest alone, so these tests depend on neither the bundled model nor the current version.
"""

import json
import shutil
from pathlib import Path

import pytest

from gpudcis.batch import fingerprints, runner
from gpudcis.batch.run_config import create_run_config
from gpudcis.batch.state.catalog import read_summary_rows
from gpudcis.batch.state.journal import Journal
from gpudcis.config import load_settings
from gpudcis.report import load_result, read_summary_row
from tests.batch.fakes import FakeDetectorFactory, InlinePool, read_calls

FIXTURE = Path(__file__).parent / "batch-0.1.0"
STATUSES = {"day1/ducts.tif": "ok", "glass.tif": "no_tissue", "truncated.tif": "failed"}
FINISHED_NAMES = ("day1/ducts.tif", "glass.tif")


def read_stored_record(name):
    return json.loads((FIXTURE / "output" / name / "result.json").read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Repeats the command on a copy in `tmp_path`, and returns the `RunSummary` and the analysed slides."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FAKE_DETECTOR_CALLS", str(tmp_path / "calls"))
    monkeypatch.setattr(runner, "LocalPool", InlinePool)

    def rerun():
        config = create_run_config(
            load_settings(tmp_path / "settings.yaml"),
            device="cpu",
            model=Path(read_stored_record("glass.tif")["provenance"]["model_digest"]),  # The fake's digest is the name.
            threshold=0.05,
            detector_factory=FakeDetectorFactory(),
        )
        summary = runner.BatchRunner(tmp_path / "output", config).run_batch([tmp_path / "slides/manifest.csv"])
        return summary, {call["slide"] for call in read_calls(tmp_path / "calls")}

    return rerun


@pytest.mark.parametrize("name", STATUSES)
def test_result_loads_completely(name):
    result, record = load_result(FIXTURE / "output" / name), read_stored_record(name)
    assert result.status == STATUSES[name]
    for key in ("score", "flagged", "invasive_score", "threshold", "tissue_mm2", "error", "provenance"):
        assert getattr(result, key) == record[key]
    assert len(result.regions) == (record["region_count"] or 0)
    assert (result.pictures is None) == (result.status == "failed")


def test_journal_rows_match_results():
    entries = list(Journal(FIXTURE / "output/.gpudcis"))
    assert {entry.name: entry.row.status for entry in entries} == STATUSES
    for entry in entries:
        stored_values = entry.row.model_dump(exclude_unset=True)
        assert stored_values.items() <= read_summary_row(FIXTURE / "output" / entry.name).model_dump().items()


def test_rerun_skips_finished_slides(tmp_path, monkeypatch, rerun):
    file_states = json.loads((FIXTURE / "file-states.json").read_text())
    monkeypatch.setattr(fingerprints, "read_file_state", lambda path: file_states[path.name])
    summary, analysed_names = rerun()
    assert analysed_names <= {"truncated.tif"}  # A new version retries failed slides.
    assert summary.skipped_count == 3 - len(analysed_names)
    assert summary.counts == {"ok": 1, "flagged": 1, "no_tissue": 1, "failed": 1}
    for name in FINISHED_NAMES:
        assert read_files(tmp_path / "output" / name) == read_files(FIXTURE / "output" / name)
    assert {row.slide: bool(row.slide_digest) for row in read_summary_rows(tmp_path / "output")}["glass.tif"]
    assert not list((tmp_path / "output").glob("gpudcis-*"))  # The old worklist is recognised and replaced.
    assert "P001" in (tmp_path / "output/summary.csv").read_text()


def test_rerun_of_copied_slides_reuses_regions(tmp_path, rerun):
    _, analysed_names = rerun()
    assert analysed_names == {"truncated.tif"}
    for name in FINISHED_NAMES:
        assert load_result(tmp_path / "output" / name).regions == load_result(FIXTURE / "output" / name).regions
    assert {path.name for path in (tmp_path / "output").rglob("*") if "edited" in path.name} == set()
