import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.svm import SVC

from gpudcis.config import Settings
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU
from gpudcis.models.bundle import BUNDLED_MODEL_DIRECTORY, load_bundle
from gpudcis.models.classifiers import PairwiseClassifier, couple_probabilities
from gpudcis.pipeline.model_loader import load_model
from gpudcis.training.estimators import fit_svm


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(BUNDLED_MODEL_DIRECTORY, tmp_path / "model")


def edit_manifest(directory, mutate):
    manifest = json.loads((directory / "bundle.json").read_text())
    mutate(manifest)
    (directory / "bundle.json").write_text(json.dumps(manifest))


def test_bundled_model_is_under_10_mb_and_states_license_terms():
    assert sum(file.stat().st_size for file in BUNDLED_MODEL_DIRECTORY.iterdir()) < 10_000_000
    assert "non-commercial" in (BUNDLED_MODEL_DIRECTORY / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda manifest: manifest.update(format=99), "format"),
        (lambda manifest: manifest["regions"]["features"].reverse(), "feature"),
        (lambda manifest: manifest["tissue"]["fine_features"].pop(), "feature"),
        (lambda manifest: manifest["tissue"]["files"].update(fine="../fine.tl.xz"), "files.fine"),
        (lambda manifest: manifest["tissue"]["files"].pop("fine"), "lists no file for fine"),
    ],
)
def test_load_model_rejects_invalid_manifest(model_directory, mutate, message):
    edit_manifest(model_directory, mutate)
    with pytest.raises(InputError, match=message):
        load_model(model_directory, Settings())


def test_load_reports_corrupt_or_missing_file(model_directory):
    (file,) = model_directory.glob("middle.*")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{file.name}.*corrupt"):
        load_bundle(model_directory).load_tissue_model()
    file.unlink()
    with pytest.raises(InputError, match="complete model directory"):
        load_bundle(model_directory).load_tissue_model()
    with pytest.raises(InputError, match="no model here"):
        load_bundle(model_directory / "absent")


def test_svm_margins_match_scikit_learn():
    features = np.random.default_rng(0).normal(size=(80, 3)).astype(np.float32)
    labels, weights = np.hypot(features[:, 0], features[:, 1]) > 1, np.linspace(0.5, 2, 80)
    identity_scaling = {
        "columns": np.arange(3),
        "centre": 0,
        "scale": 1,
        "low": -9,
        "high": 9,
        "svm_projection": np.eye(3),
    }
    margins = PairwiseClassifier(identity_scaling | fit_svm(CPU, features, labels, weights, 2.0)).compute_margins(
        CPU, features
    )
    assert margins["svm"] == pytest.approx(
        SVC(C=2, gamma=1).fit(features, labels, weights).decision_function(features), abs=1e-5
    )


def test_couple_probabilities_equals_softmax_for_consistent_log_odds():
    benign, dcis, invasive = logits = np.random.default_rng(0).normal(0, 3, (3, 20))
    log_odds = {"dcis-benign": dcis - benign, "invasive-benign": invasive - benign, "invasive-dcis": invasive - dcis}
    assert couple_probabilities(log_odds) == pytest.approx(softmax(logits, axis=0)[1:].T)
