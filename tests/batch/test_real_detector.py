"""The commands with the bundled model."""

import json
import subprocess
import sys

from tests.batch.soak import Soak


def test_demo_reports_synthetic_slide_and_report_path(tmp_path):
    completed = subprocess.run([sys.executable, "-m", "gpudcis", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    report = tmp_path / "demo-results/synthetic-demo.tif/report.html"
    assert "not real tissue" in completed.stdout
    assert str(report) in completed.stdout
    assert "gpudcis serve demo-results" in completed.stdout
    assert json.loads(report.with_name("result.json").read_text())["region_count"] > 0


def test_short_soak_matches_clean_run(tmp_path):
    soak = Soak(tmp_path)
    soak.run(slide_count=10, kill_count=2)
    assert soak.kill_counts.total() == 2
    # The replaced slide also has a superseded result if its first content was analysed in time.
    statuses = [status for name, status in soak.harness.read_statuses().items() if ".superseded-" not in name]
    assert sorted(statuses) == ["failed"] + ["ok"] * 9
