"""Cross-validation folds that are grouped by patient and stratified by class."""

import warnings

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

_MAX_SHUFFLE_COUNT = 20


def assign_patient_folds(patients: np.ndarray, labels: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold index of each of the [n] rows; there are fewer than `fold_count` folds if patients are few.

    Every class with two or more patients is in at least two folds, so every training set contains it. If no shuffle
    achieves that, each patient is a fold.
    """
    # One row for each patient and class, so that stratification balances patients rather than regions.
    pairs, pair_indices = np.unique(np.column_stack([patients, labels]), axis=0, return_inverse=True)
    pair_patients, pair_labels = pairs.T
    classes, patient_counts = np.unique(pair_labels, return_counts=True)
    fold_count, random_state = min(fold_count, int(patient_counts.max())), np.random.RandomState(seed % 2**32)
    for _ in range(_MAX_SHUFFLE_COUNT if fold_count > 1 else 0):
        folds = np.empty(len(pairs), int)
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=random_state)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # A class has fewer patients than folds.
            for fold, (_, test_indices) in enumerate(splitter.split(pairs, pair_labels, pair_patients)):
                folds[test_indices] = fold
        if all(len(set(folds[pair_labels == name])) > 1 for name in classes[patient_counts > 1]):
            return folds[pair_indices.ravel()]
    return np.unique(patients, return_inverse=True)[1]
