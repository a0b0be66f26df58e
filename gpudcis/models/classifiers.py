"""Inference with the tissue model and the region model."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from gpudcis.kernels.device import Device
from gpudcis.models.adaptation import Adaptation
from gpudcis.models.network import TissueNetwork
from gpudcis.models.trees import TreeEnsemble

CLASS_PAIRS = {
    "dcis-benign": ("dcis", "benign"),
    "invasive-benign": ("invasive", "benign"),
    "invasive-dcis": ("invasive", "dcis"),
}
"""The positive and the negative class of each pairwise classifier."""
_BATCH_ROW_COUNT = 2048


@dataclass(frozen=True)
class TissueModel:
    """The forests that classify middle and fine superpixels, and the network that corrects them."""

    classes: tuple[str, ...]
    """The class of each probability column."""
    middle: TreeEnsemble
    fine: TreeEnsemble
    network: TissueNetwork | None = None


@dataclass(frozen=True)
class PairwiseClassifier:
    """An ensemble that predicts the log odds of one class against another. Its `arrays`, for F features:

    - `columns` [F], `centre`, `scale`, `low`, `high`: the feature indices, their standardization and clipping range;
    - `logistic_weights` [F], `logistic_bias`: the L1 logistic model, if any; likewise `ridge_*` for the L2 one;
    - `svm_projection` [F, P], `svm_vectors` [S, P], `svm_weights` [S], `svm_bias`: the RBF SVM (gamma 1), if any;
    - `boosting_columns`: the indices, among the F, that `boosting` takes;
    - `vote_weights`, `vote_bias`: the calibrated linear combination of the members' margins.
    """

    arrays: dict[str, np.ndarray]
    boosting: TreeEnsemble | None = None

    def standardize_features(self, features: np.ndarray) -> np.ndarray:
        """Return the [n, F] standardized columns of `features`, clipped to the training range; NaN becomes 0."""
        arrays = self.arrays
        standardized = (features[:, arrays["columns"]] - arrays["centre"]) / arrays["scale"]
        return np.nan_to_num(np.clip(standardized, arrays["low"], arrays["high"]))

    def compute_margins(self, device: Device, features: np.ndarray) -> dict[str, np.ndarray]:
        """Return each member's [n] decision values for the host array `features`, by member name."""
        arrays, inputs, margins = self.arrays, self.standardize_features(features).astype(np.float64), {}
        for name in ("logistic", "ridge"):
            if f"{name}_weights" in arrays:
                margins[name] = inputs @ arrays[f"{name}_weights"] + arrays[f"{name}_bias"]
        if "svm_weights" in arrays:
            points, vectors = inputs @ arrays["svm_projection"], arrays["svm_vectors"].astype(np.float64)
            squared_distances = (points**2).sum(axis=1)[:, None] - 2 * points @ vectors.T + (vectors**2).sum(axis=1)
            margins["svm"] = np.exp(-squared_distances) @ arrays["svm_weights"] + arrays["svm_bias"]
        if self.boosting:
            tree_inputs = device.xp.asarray(inputs[:, arrays["boosting_columns"]])
            probabilities = device.to_host(self.boosting.predict_probabilities(device, tree_inputs))[:, 1]
            margins["boosting"] = np.log(probabilities + 1e-4) - np.log(1.0001 - probabilities)
        return margins

    def compute_log_odds(self, device: Device, features: np.ndarray) -> np.ndarray:
        """Return the [n] calibrated log odds of the positive class."""
        margins = np.column_stack(list(self.compute_margins(device, features).values()))
        return margins @ self.arrays["vote_weights"] + self.arrays["vote_bias"]


@dataclass(frozen=True)
class RegionModel:
    """One pairwise classifier for each key of `CLASS_PAIRS`."""

    classifiers: dict[str, PairwiseClassifier]
    adaptation: Adaptation | None = None

    def predict_scores(self, device: Device, features: np.ndarray, *, are_ducts: bool = True) -> np.ndarray:
        """Return the [n, 2] probabilities of DCIS and of invasive carcinoma for [n, features] host `features`.

        Regions that are not ducts cannot be DCIS, so they are classified only as invasive or benign.
        """
        scores = [np.empty((0, 2))]
        for start in range(0, len(features), _BATCH_ROW_COUNT):
            batch = features[start : start + _BATCH_ROW_COUNT]
            log_odds = {
                name: classifier.compute_log_odds(device, batch) for name, classifier in self.classifiers.items()
            }
            if not are_ducts:
                log_odds["invasive-dcis"] = np.full(len(batch), np.inf)
            scores.append(couple_probabilities(log_odds))
        base_scores = np.concatenate(scores)
        return self.adaptation.correct_scores(features, base_scores) if self.adaptation else base_scores


def couple_probabilities(log_odds: dict[str, np.ndarray]) -> np.ndarray:
    """Return [n, 2] DCIS and invasive probabilities from `log_odds` by class pair (Price et al. 1995)."""
    dcis = -np.logaddexp(-log_odds["dcis-benign"], log_odds["invasive-dcis"])
    invasive = -np.logaddexp(-log_odds["invasive-benign"], -log_odds["invasive-dcis"])
    return expit(np.column_stack([dcis, invasive]))
