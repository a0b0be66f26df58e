import numpy as np
import pytest
from scipy.stats import wilcoxon
from sklearn.preprocessing import MinMaxScaler

from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.dataset import Samples, assign_patient_folds, split_and_scale
from gpudcis.mammography.protocol import Trial, run_trials
from gpudcis.mammography.ranking import (
    FeatureSetRuns,
    compute_classifier_wins,
    compute_paired_p_value,
    rank_feature_sets,
)


def test_folds_group_patients_and_contain_both_classes():
    rng = np.random.default_rng(0)
    for _ in range(200):
        # Five patients of each class, the fewest allowed; some have a mass of both kinds.
        patients = np.concatenate([np.arange(5), np.arange(5) + rng.integers(6)]).repeat(2)
        samples = Samples(np.zeros((20, 1)), np.arange(20) >= 10, patients)
        folds = assign_patient_folds(samples, 5, rng)
        assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
        assert len(set(zip(samples.malignant, folds, strict=True))) == 10


def test_scaling_is_fitted_to_training_rows_only():
    values = np.random.default_rng(0).normal(size=(20, 3))
    values[15:] *= 10
    values[19, 0] = np.nan
    train, test = split_and_scale(Samples(values, np.zeros(20, bool), np.arange(20)), np.arange(20) >= 15)
    expected = MinMaxScaler().fit(values[:15]).transform(values[15:])
    expected[4, 0] = train.values[:, 0].mean()
    assert test.values == pytest.approx(expected)


def compute_nested_auc(samples, shuffle):
    runs = [run_trials(samples, {"": [0, 1]}, (split,), shuffle) for split in range(12)]
    return FeatureSetRuns(runs).nested_aucs.mean()


def test_patient_identity_does_not_leak_into_auc():
    rng = np.random.default_rng(0)
    patients = np.arange(60).repeat(2)
    assert compute_nested_auc(Samples(rng.random((60, 2))[patients], patients % 2 == 0, patients), False) < 0.7


def test_shuffled_labels_give_chance():
    malignant = np.arange(100) % 2 == 0
    samples = Samples(np.random.default_rng(0).random((100, 2)) + malignant[:, None], malignant, np.arange(100))
    assert {trial.auc for trial in run_trials(samples, {"": [0, 1]}, (0,), False)} == {1}
    assert compute_nested_auc(samples, True) == pytest.approx(0.5, abs=0.1)


def make_runs(level):
    """SVM is best on the test runs and the forest as good, but tuning prefers naive Bayes."""
    noise = np.random.default_rng(0).normal(0, 0.01, 15)
    offsets = {"svm": 0, "forest": -0.001, "lmt": -0.1, "knn": -0.3, "bayes": -0.2}
    return FeatureSetRuns(
        [
            [
                Trial("v", name, 0, name == "bayes", level + offsets[name] + (name == "forest") * e)
                for name in CLASSIFIERS
            ]
            for e in (*noise, *-noise)
        ]
    )


def test_median_auc_selects_on_test_set_and_nested_auc_on_tuning_set():
    results = {"hgd": make_runs(0.8), "hog": make_runs(0.6), "clinical": make_runs(0.8), "hgd+clinical": make_runs(0.9)}
    first, hgd, _, hog = rank_feature_sets(results)
    assert first[:5] == ("hgd+clinical", 0.9, 0.7, "v", "svm")
    assert (hgd.p_vs_best, hgd.p_vs_clinical, hgd.p_vs_alone) == (None, 1, None)
    assert max(first.p_vs_alone, hog.p_vs_best) < 0.001
    fractions = {"svm": 0.5, "forest": 0.5, "lmt": 0, "knn": 0, "bayes": 0}
    assert compute_classifier_wins(results) == {"alone": fractions, "with clinical data": fractions}


@pytest.mark.parametrize("count", [8, 100])
def test_paired_test_matches_scipy(count):
    first, second = np.random.default_rng(0).random((2, count))
    assert compute_paired_p_value(first, second) == pytest.approx(wilcoxon(first, second).pvalue)
