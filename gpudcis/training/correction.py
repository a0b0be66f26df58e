"""Fitting an `Adaptation` to labelled regions, and comparing it with its base model on held-out patients."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize

from gpudcis.models.adaptation import Adaptation, compute_kernel, compute_log_odds
from gpudcis.regions.feature_sets import get_feature_family
from gpudcis.training.regions import UNLABELED

FAMILY_VARIANCE = 0.25
"""The total variance of each feature family after scaling. A larger value makes the correction more local."""
RIDGE_PENALTY = 0.1
UNLABELED_PENALTY = 0.04
"""The penalty on the squared correction of an unlabelled region, per unit of its weight."""
MAX_LABELED_COUNT, MAX_UNLABELED_COUNT = 2000, 1000
"""Limits on the stored regions, which bound the bundle's size and the fitting time."""
MISSED_LESION_COST = 5
"""The cost of a missed lesion; any other error costs 1."""
MAX_SENSITIVITY_LOSS = 0.05
"""The fraction of the lesions that an adaptation may additionally miss, however many false flags it removes."""


class RegionSet(NamedTuple):
    """n regions. `labels` are `benign`, `dcis`, `invasive` or `UNLABELED`."""

    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    slide_digests: np.ndarray
    base_scores: np.ndarray
    """[n, 2]: the probabilities of DCIS and invasive carcinoma without any adaptation."""

    def select_rows(self, selection: np.ndarray) -> "RegionSet":
        """Return the regions that `selection`, a mask or indices, selects."""
        return RegionSet(*(column[selection] for column in self))

    def concatenate(self, other: "RegionSet") -> "RegionSet":
        """Return these regions followed by `other`."""
        return RegionSet(*map(np.concatenate, zip(self, other, strict=True)))


class ErrorCounts(NamedTuple):
    """Misclassified regions, by type of error."""

    missed_lesions: int
    false_flags: int
    wrong_class: int
    """Lesions that are flagged as DCIS instead of invasive, or the reverse."""

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def cost(self) -> int:
        return MISSED_LESION_COST * self.missed_lesions + self.false_flags + self.wrong_class

    def is_worse_than(self, other: "ErrorCounts", lesion_count: int) -> bool:
        """Return whether the total or the cost is higher than in `other`, or too many more lesions are missed."""
        loses_sensitivity = self.missed_lesions - other.missed_lesions > MAX_SENSITIVITY_LOSS * lesion_count
        return loses_sensitivity or self.total > other.total or self.cost > other.cost


def classify_scores(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the class of each row of [n, 2] `scores` at the DCIS and invasive `thresholds`; DCIS takes precedence."""
    return np.select((scores >= thresholds).T, ["dcis", "invasive"], "benign")


def count_errors(predicted: np.ndarray, labels: np.ndarray) -> ErrorCounts:
    """Compare the `predicted` classes with `labels`, ignoring unlabelled regions."""
    is_lesion, is_flagged = np.isin(labels, ("dcis", "invasive")), predicted != "benign"
    masks = is_lesion & ~is_flagged, (labels == "benign") & is_flagged, is_lesion & is_flagged & (predicted != labels)
    return ErrorCounts(*(int(mask.sum()) for mask in masks))


def fit_adaptation(regions: RegionSet, feature_names: tuple[str, ...], thresholds: np.ndarray) -> Adaptation:
    """Fit the smallest correction that moves each labelled region one unit of log odds past the `thresholds`.

    The loss is a smoothed hinge, so regions that the base model already classifies with that margin cause no change,
    and one wrong label has bounded influence. Unlabelled regions only penalize changes to their own scores.
    """
    regions = _limit_region_count(regions)
    mean, scale = _fit_scaling(regions.features, feature_names)
    is_labeled = regions.labels != UNLABELED
    labeled, unlabeled = regions.select_rows(is_labeled), regions.select_rows(~is_labeled)
    kernel = compute_kernel(regions.features, labeled.features, mean, scale)
    # With kernel = factor @ factor.T the ridge penalty is the squared norm of the parameters, which L-BFGS needs.
    factor = cholesky(kernel[is_labeled] + 1e-4 * np.eye(len(labeled.labels)), lower=True)
    unlabeled_factor = solve_triangular(factor, kernel[~is_labeled].T, lower=True).T
    is_positive = labeled.labels[:, None] == np.array(["dcis", "invasive"])
    signs, positive_fractions = np.where(is_positive, 1, -1), is_positive.sum(axis=0) / max(len(is_positive), 1)
    class_fractions = np.where(is_positive, positive_fractions, 1 - positive_fractions)
    weights = labeled.weights[:, None] * 0.5 / np.maximum(class_fractions, 0.1)
    offsets = compute_log_odds(labeled.base_scores) - compute_log_odds(thresholds)

    def compute_loss_and_gradient(flat_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = flat_parameters.reshape(-1, 2)
        violations = np.maximum(1 - signs * (offsets + factor @ parameters), 0)
        slopes, changes = np.minimum(violations, 1), unlabeled_factor @ parameters
        penalized_changes = UNLABELED_PENALTY * unlabeled.weights[:, None] * changes
        loss = (weights * slopes * (violations - slopes / 2)).sum()
        loss += (RIDGE_PENALTY * (parameters**2).sum() + (penalized_changes * changes).sum()) / 2
        gradient = RIDGE_PENALTY * parameters + unlabeled_factor.T @ penalized_changes
        return loss, (gradient - factor.T @ (weights * slopes * signs)).ravel()

    coefficients = np.zeros((len(is_labeled), 2))
    if is_labeled.any():
        solution = minimize(compute_loss_and_gradient, np.zeros(signs.size), jac=True, method="L-BFGS-B")
        coefficients[is_labeled] = solve_triangular(factor.T, solution.x.reshape(-1, 2))
    return Adaptation(*regions, mean, scale, coefficients)


def _limit_region_count(regions: RegionSet) -> RegionSet:
    """Keep the regions with the highest weights, with ties broken at random."""
    order = np.lexsort((np.random.default_rng(0).random(len(regions.labels)), -regions.weights))
    is_labeled = regions.labels[order] != UNLABELED
    indices = np.concatenate([order[is_labeled][:MAX_LABELED_COUNT], order[~is_labeled][:MAX_UNLABELED_COUNT]])
    return regions.select_rows(np.sort(indices))


def _fit_scaling(features: np.ndarray, feature_names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Standardize so that each feature family, however many features it has, has the same total variance."""
    values = np.ma.masked_invalid(features.astype(np.float64))
    mean, deviation = np.ma.filled(values.mean(axis=0), 0), np.ma.filled(values.std(axis=0), 0)
    families = list(map(get_feature_family, feature_names))
    _, family_indices, family_sizes = np.unique(families, return_inverse=True, return_counts=True)
    variances = FAMILY_VARIANCE / family_sizes[family_indices]
    return mean, np.where(deviation > 1e-6, deviation, np.inf) / np.sqrt(variances)
