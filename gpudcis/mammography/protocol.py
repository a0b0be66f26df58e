"""One run of the paper's experiment: split by patient, tune on the training set, evaluate on the test set."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpudcis.evaluation.curves import compute_roc_auc
from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.dataset import Samples, assign_patient_folds, split_and_scale

OUTER_FOLD_COUNT = 5
TUNING_FOLD_COUNT = 3


class TuningResult(NamedTuple):
    classifier: str
    parameter: float
    auc: float  # the mean over the folds
    scores: np.ndarray  # out-of-fold score of each row


class Trial(NamedTuple):
    """The result of one variant with one classifier in one run. The fields are columns of `runs.csv`."""

    variant: str
    classifier: str
    parameter: float
    tuning_auc: float
    auc: float


def tune_classifiers(samples: Samples, classifiers: Iterable[str], seed: int) -> list[TuningResult]:
    """Return the best parameter of each of `classifiers`, by cross-validation grouped by patient."""
    folds = assign_patient_folds(samples, TUNING_FOLD_COUNT, np.random.default_rng(seed))
    splits = [split_and_scale(samples, folds == fold) for fold in range(TUNING_FOLD_COUNT)]
    results = []
    for name in classifiers:
        grid, score_grid = CLASSIFIERS[name]
        scores, aucs = np.empty((len(grid), len(folds))), np.zeros(len(grid))
        for fold, (train, validation) in enumerate(splits):
            scores[:, folds == fold] = fold_scores = score_grid(train, validation.values, grid, seed)
            aucs += [compute_roc_auc(validation.malignant, row) / TUNING_FOLD_COUNT for row in fold_scores]
        aucs = aucs.round(9)  # so that equal AUCs tie
        best_index = aucs.argmax()
        results.append(TuningResult(name, grid[best_index], float(aucs[best_index]), scores[best_index]))
    return results


def run_trials(samples: Samples, variants: dict[str, list[int]], seed: tuple[int, ...], shuffle: bool) -> list[Trial]:
    """Evaluate each of `variants` (column indices by name) with each classifier; `shuffle` permutes the feature rows.

    The split depends only on `seed`, so the runs of all feature sets are paired.
    """
    rng = np.random.default_rng(seed)
    test_mask = assign_patient_folds(samples, OUTER_FOLD_COUNT, rng) == 0
    fitting_seed = int(rng.integers(2**31))
    if shuffle:
        samples = samples._replace(values=rng.permutation(samples.values))
    trials = []
    for variant, columns in variants.items():
        variant_samples = samples.select_columns(columns)
        train, test = split_and_scale(variant_samples, test_mask)
        for name, parameter, tuning_auc, _ in tune_classifiers(
            variant_samples.select_rows(~test_mask), CLASSIFIERS, fitting_seed
        ):
            (scores,) = CLASSIFIERS[name].score_grid(train, test.values, [parameter], fitting_seed)
            trials.append(
                Trial(variant, name, parameter, tuning_auc, round(compute_roc_auc(test.malignant, scores), 9))
            )
    return trials
