import numpy as np
import pytest
from scipy.stats import binom, binomtest
from sklearn import metrics

from gpudcis.evaluation.bootstrap import compute_bootstrap_interval, widen_degenerate_interval
from gpudcis.evaluation.curves import UNDETECTED_SCORE, FrocCurve, RocCurve, compute_auc_interval, compute_roc_auc
from gpudcis.evaluation.matching import compute_epithelium_overlap


@pytest.mark.parametrize("seed", range(5))
def test_roc_agrees_with_scikit_learn_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    labels, weights = rng.random(60) < 0.4, rng.integers(0, 4, 60)
    scores = (rng.random(60) + labels * 0.3).round(1)
    assert compute_roc_auc(labels, scores) == pytest.approx(metrics.roc_auc_score(labels, scores))
    curve = metrics.roc_curve(labels, scores, drop_intermediate=False)[:2]
    assert np.allclose(RocCurve(labels, scores).compute_points(), curve)
    weighted = metrics.roc_auc_score(labels, scores, sample_weight=weights)
    assert RocCurve(labels, scores).compute_auc(weights) == pytest.approx(weighted)


def test_one_class_or_one_patient_gives_no_estimate():
    assert np.isnan(compute_roc_auc([1, 1], [0.2, 0.3]))
    assert compute_auc_interval([1, 1], [0.2, 0.3], ["a", "b"], draw_count=20) is None
    assert compute_auc_interval([0, 1], [0.2, 0.3], ["a", "a"]) is None


def test_copies_of_a_patients_slides_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 2
    sample = labels, rng.random(30) + labels * 0.4, np.arange(30)
    low, high = compute_auc_interval(*sample, draw_count=200)
    assert low < compute_roc_auc(*sample[:2]) < high
    assert compute_auc_interval(*(np.repeat(column, 5) for column in sample), draw_count=200) == pytest.approx(
        (low, high)
    )


def test_interval_of_a_proportion_matches_binomial():
    hits = np.arange(200) < 60
    interval = compute_bootstrap_interval(lambda weights: weights @ hits / 200, np.arange(200))
    assert interval == pytest.approx(np.array(binom.interval(0.95, 200, 0.3)) / 200, abs=0.01)


def test_froc_matches_worked_example():
    # Descending scores: lesion 0.9, false 0.8, lesion and false tied at 0.6, false 0.5, false 0.4, lesion 0.3.
    froc = FrocCurve(
        [[0.9, 0.3], [0.6, UNDETECTED_SCORE], [], []], [[0.95, 0.9], [0.7], [0.8, 0.5, 0.4], [0.6]], [0, 0, 1, 1]
    )
    assert froc.compute_sensitivities([0, 0.5, 1, 1.9, 2, 99]).tolist() == [0.25, 0.25, 0.5, 0.5, 0.75, 0.75]
    assert np.array(froc.compute_points()).tolist() == [[0.9, 0.6, 0.3], [0, 1, 2], [0.25, 0.5, 0.75]]


@pytest.mark.parametrize("seed", range(5))
def test_weighted_froc_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    negative, weights, rates = np.arange(12) % 2 == 0, rng.integers(0, 4, 12), [0, 0.5, 1, 2, 3]
    targets = [rng.integers(0, 20, 0 if is_negative else 3) for is_negative in negative]
    regions = [rng.integers(0, 20, rng.integers(7)) for _ in negative]
    drawn = np.repeat(np.arange(12), weights)
    lesions = np.concatenate([targets[slide] for slide in drawn])
    false = [np.mean([(regions[slide] >= t).sum() for slide in drawn if negative[slide]]) for t in range(21)]
    expected = [max((lesions >= t).mean() for t in range(21) if false[t] <= rate) for rate in rates]
    assert FrocCurve(targets, regions, negative).compute_sensitivities(rates, weights) == pytest.approx(expected)


def test_epithelium_dice_is_scikit_learns_f1_over_labelled_pixels():
    rng = np.random.default_rng(0)
    mask, tissue = rng.integers(0, 3, (24, 36), np.uint8), rng.integers(0, 4, (6, 9), np.uint8)
    upsampled = tissue.repeat(4, 0).repeat(4, 1)
    numerator, denominator = compute_epithelium_overlap(mask, tissue)
    assert numerator / denominator == pytest.approx(metrics.f1_score(mask[mask > 0] == 1, upsampled[mask > 0] == 1))


@pytest.mark.parametrize("hit_count", [0, 10])
def test_interval_without_errors_matches_clopper_pearson(hit_count):
    interval = compute_bootstrap_interval(lambda weights: hit_count / 10, np.arange(10), draw_count=10)
    assert widen_degenerate_interval(interval, 10) == pytest.approx(binomtest(hit_count, 10).proportion_ci())
