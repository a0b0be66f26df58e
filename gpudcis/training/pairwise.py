"""Fitting one pairwise classifier: its members, each tuned by cross-validation, and their calibrated mean."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from gpudcis.config.training import Classifier, TrainingSettings
from gpudcis.kernels.device import CPU, Device
from gpudcis.models.classifiers import PairwiseClassifier
from gpudcis.regions.feature_sets import TEXTURE_FAMILIES, get_feature_family, get_feature_set
from gpudcis.regions.network_features import INVASION_FEATURE_NAME
from gpudcis.training.estimators import fit_boosting, fit_logistic, fit_svm

PARAMETER_GRIDS: dict[Classifier, tuple[float, ...]] = {
    "logistic": (0.03, 0.1),
    "ridge": (0.03,),
    "svm": (0.5, 2.0),
    "boosting": (2, 4),
}
"""C for the logistic models and the SVM, and tree depth for boosting; the most regularized value comes first."""
MIN_AUC_GAIN = 0.005
"""A less regularized value is selected only if it raises the AUC by more than this."""
TOTAL_WEIGHT = 500
SVM_DIMENSION_COUNT = 64
TEXTURE_FAMILY_WEIGHT = 8
"""Each texture family has the total variance of this many other features."""
BOOSTING_FEATURE_COUNT = 120
MAX_SAMPLE_COUNT = 6000
_NEIGHBOURHOOD_NAMES = (INVASION_FEATURE_NAME, "neighbours.invasive_share")
"""These do not decide whether a duct is DCIS, which can lie inside invasive carcinoma; see `regions.scoring`."""
_CYTOLOGY_FAMILIES = (*TEXTURE_FAMILIES, "nuclei", "rim")


class LabeledSamples(NamedTuple):
    """[n, F] `features`, with [n] boolean `labels` and [n] `weights`."""

    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "LabeledSamples":
        """Return the rows that `selection`, a mask or indices, selects."""
        return LabeledSamples(*(column[selection] for column in self))

    def balance_weights(self) -> np.ndarray:
        """Return the weights, scaled so that each class sums to half of `TOTAL_WEIGHT`."""
        class_totals = np.where(self.labels, self.weights[self.labels].sum(), self.weights[~self.labels].sum())
        return self.weights / class_totals * TOTAL_WEIGHT / 2


class PairwiseFit(NamedTuple):
    classifier: PairwiseClassifier
    out_of_fold_log_odds: np.ndarray
    parameters: dict[str, float]
    """The selected grid value of each member."""


def select_feature_columns(pair_name: str, feature_names: Sequence[str], settings: TrainingSettings) -> dict[int, str]:
    """Return the index and the name of each of `feature_names` that the classifier for a key of `CLASS_PAIRS` uses.

    Invasive against benign uses only the neighbourhood, if it is among them: a whole slide has too many benign regions
    to judge each alone. Invasive against DCIS does not use cytology, which is alike in both.
    """
    if pair_name == "invasive-benign" and INVASION_FEATURE_NAME in feature_names:
        return {feature_names.index(INVASION_FEATURE_NAME): INVASION_FEATURE_NAME}
    columns = {
        index: name
        for index, name in enumerate(feature_names)
        if get_feature_set(name) in settings.features and name not in _NEIGHBOURHOOD_NAMES
    }
    architectural = {
        index: name for index, name in columns.items() if get_feature_family(name) not in _CYTOLOGY_FAMILIES
    }
    return architectural if architectural and pair_name == "invasive-dcis" else columns


def create_constant_classifier(log_odds: float) -> PairwiseClassifier:
    """Return a classifier that predicts `log_odds` for every region."""
    arrays = dict.fromkeys(("centre", "scale", "low", "high", "logistic_weights"), np.empty(0, np.float32))
    votes = {"logistic_bias": np.zeros(1), "vote_weights": np.ones(1), "vote_bias": np.array([log_odds])}
    return PairwiseClassifier(arrays | votes | {"columns": np.empty(0, np.int32)})


def fit_pairwise_classifier(
    device: Device,
    settings: TrainingSettings,
    columns: dict[int, str],
    samples: LabeledSamples,
    in_pair: np.ndarray,
    folds: np.ndarray,
    prior_log_odds: float,
    report_step: Callable[[], None],
) -> PairwiseFit:
    """Fit to the `columns` of the `samples` where the mask `in_pair` is true, and predict all rows out of fold.

    `folds` is each row's fold index. The log odds are calibrated for balanced classes, plus `prior_log_odds`.
    `report_step` is called after each fold and after the final fit.
    """
    pair_samples = samples.select_rows(in_pair)
    grids = {member: grid for member, grid in PARAMETER_GRIDS.items() if member in settings.classifiers}
    margins = {(member, value): np.zeros(len(folds)) for member, grid in grids.items() for value in grid}
    for fold in np.unique(folds):
        trainer = _Trainer(device, settings, columns, samples.select_rows(in_pair & (folds != fold)))
        for (member, value), margin in margins.items():
            classifier = trainer.fit_members({member: value})
            margin[folds == fold] = classifier.compute_margins(CPU, samples.features[folds == fold])[member]
        report_step()
    labels, weights, parameters = pair_samples.labels, pair_samples.balance_weights(), {}
    for member, grid in grids.items():
        aucs = np.array(
            [roc_auc_score(labels, margins[member, value][in_pair], sample_weight=weights) for value in grid]
        )
        parameters[member] = grid[np.argmax(aucs >= aucs.max() - MIN_AUC_GAIN)]
    selected_margins = np.column_stack([margins[selection] for selection in parameters.items()])
    # Give each member's margins the same variance, then convert their mean to log odds by Platt scaling.
    vote_weights = 1 / np.maximum(selected_margins[in_pair].std(axis=0), 1e-6) / len(parameters)
    platt = LogisticRegression().fit(selected_margins[in_pair] @ vote_weights[:, None], labels, sample_weight=weights)
    vote_weights *= max(platt.coef_[0, 0], 0.1)
    bias = platt.intercept_ + prior_log_odds
    members = _Trainer(device, settings, columns, pair_samples).fit_members(parameters)
    arrays = members.arrays | {"vote_weights": vote_weights, "vote_bias": bias}
    report_step()
    return PairwiseFit(
        PairwiseClassifier(arrays, members.boosting),
        selected_margins @ vote_weights + bias,
        {str(member): value for member, value in parameters.items()},
    )


class _Trainer:
    """Standardizes one training set once, for fits with several parameter values."""

    def __init__(
        self, device: Device, settings: TrainingSettings, columns: dict[int, str], samples: LabeledSamples
    ) -> None:
        self.device, self.seed = device, settings.seed
        if len(samples.features) > MAX_SAMPLE_COUNT:
            samples = _subsample_by_weight(samples, np.random.default_rng(settings.seed))
        self.labels, self.weights = samples.labels, samples.balance_weights()
        self.scaling = _fit_scaling(samples.features, columns, self.weights)
        self.features = PairwiseClassifier(self.scaling).standardize_features(samples.features)

    def fit_members(self, parameters: dict[Classifier, float]) -> PairwiseClassifier:
        arrays, boosting, targets = dict(self.scaling), None, (self.labels, self.weights)
        for member, cost in parameters.items():
            if member in ("logistic", "ridge"):
                arrays |= fit_logistic(self.device, self.features, *targets, cost, member)
        if "svm" in parameters:
            arrays["svm_projection"] = projection = self._compute_projection()
            arrays |= fit_svm(self.device, self.features @ projection, *targets, parameters["svm"])
        if "boosting" in parameters:
            mean_differences = np.abs(np.where(self.labels, self.weights, -self.weights) @ self.features) / TOTAL_WEIGHT
            arrays["boosting_columns"] = columns = np.sort(np.argsort(-mean_differences)[:BOOSTING_FEATURE_COUNT])
            boosting = fit_boosting(self.features[:, columns], *targets, int(parameters["boosting"]), self.seed)
        return PairwiseClassifier(arrays, boosting)

    def _compute_projection(self) -> np.ndarray:
        """Return the leading principal axes, scaled for an RBF kernel of gamma 1."""
        weighted = self.features * np.sqrt(self.weights / TOTAL_WEIGHT, dtype=np.float32)[:, None]
        feature_count = weighted.shape[1]
        index_range = max(feature_count - SVM_DIMENSION_COUNT, 0), feature_count - 1
        variances, axes = eigh(weighted.T @ weighted, subset_by_index=index_range)
        return (axes * np.sqrt(0.7 / max(variances.sum(), 1e-9))).astype(np.float32)


def _subsample_by_weight(samples: LabeledSamples, rng: np.random.Generator) -> LabeledSamples:
    """Draw `MAX_SAMPLE_COUNT` rows with replacement, since SVM fitting is superlinear; counts become the weights."""
    draws = rng.choice(len(samples.features), MAX_SAMPLE_COUNT, p=samples.balance_weights() / TOTAL_WEIGHT)
    indices, counts = np.unique(draws, return_counts=True)
    return samples.select_rows(indices)._replace(weights=counts.astype(float))


def _fit_scaling(features: np.ndarray, columns: dict[int, str], weights: np.ndarray) -> dict[str, np.ndarray]:
    values = features[:, list(columns)]
    finite_weights = np.isfinite(values) * weights[:, None]
    values = np.nan_to_num(values)
    totals = np.maximum(finite_weights.sum(axis=0), 1e-9)
    mean = (finite_weights * values).sum(axis=0) / totals
    deviation = np.sqrt((finite_weights * (values - mean) ** 2).sum(axis=0) / totals)
    # Hundreds of correlated texture features, which vary with focus and scanner, must not dominate the other families.
    families = list(map(get_feature_family, columns.values()))
    sizes = Counter(families)
    gains = np.sqrt(
        [min(TEXTURE_FAMILY_WEIGHT / sizes[name], 1) if name in TEXTURE_FAMILIES else 1 for name in families]
    )
    gains /= gains.max()
    scale = np.where(deviation > 1e-6, deviation, np.inf) / gains
    standardized = np.where(finite_weights, (values - mean) / scale, 0)
    low, high = np.clip(np.percentile(standardized, [0.5, 99.5], axis=0), -4, 4)
    scaling = {"centre": mean, "scale": scale, "low": low, "high": high}
    return {"columns": np.array(list(columns), np.int32)} | {
        name: array.astype(np.float32) for name, array in scaling.items()
    }
