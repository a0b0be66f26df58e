"""Models that release 0.1.0 trained on generated images must give the scores that it gave."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gpudcis
from gpudcis.cli import app

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"


def test_model_bundle_gives_recorded_scores():
    expected = json.loads((FIXTURE_DIRECTORY / "model_scores.json").read_text())
    result = gpudcis.detect(
        FIXTURE_DIRECTORY / "model_slide.jpg", mpp=0.5, model=FIXTURE_DIRECTORY / "model", device="cpu"
    )
    actual = [
        {"area_px": region.outline.area, "score": region.score, "invasive_score": region.invasive_score}
        for region in result.regions
    ]
    assert actual == [pytest.approx(region, abs=1e-5) for region in expected]


@pytest.mark.parametrize("classifier", ["svm", "forest", "lmt", "knn", "bayes"])
def test_mammography_model_gives_recorded_scores(classifier, tmp_path):
    pytest.importorskip("curvelets")
    directory, output_path = FIXTURE_DIRECTORY / "mammography", tmp_path / "scores.csv"
    arguments = ["mammo", "predict", directory / classifier, directory / "index.csv", "-o", output_path, "--jobs", 1]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert output_path.read_text() == (directory / f"{classifier}_scores.csv").read_text()
