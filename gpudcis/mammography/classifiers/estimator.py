"""The logistic model tree as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gpudcis.mammography.classifiers.model_tree import fit_model_trees
from gpudcis.mammography.dataset import Samples


class LogisticModelTree(ClassifierMixin, BaseEstimator):
    """A pruned decision tree with a logistic model in each leaf, for two classes.

    `n_iterations` is the number of LogitBoost iterations at each node. `random_state` seeds the pruning folds.
    """

    def __init__(self, n_iterations: int = 10, random_state: int | None = None) -> None:
        self.n_iterations = n_iterations
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Rows that share a value of `groups`, such as a patient, stay in one pruning fold."""
        values, labels = validate_data(self, X, y, dtype=np.float64, order="C", force_writeable=True)
        check_classification_targets(labels)
        check_consistent_length(values, groups)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) != 2:
            raise ValueError(f"Only binary classification is supported. y has {len(self.classes_)} class(es).")
        samples = Samples(
            values, class_indices == 1, np.arange(len(class_indices)) if groups is None else np.asarray(groups)
        )
        seed = check_random_state(self.random_state).randint(2**31)
        (self.tree_,) = fit_model_trees(samples, [self.n_iterations], seed)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        values = validate_data(self, X, dtype=np.float64, order="C", force_writeable=True, reset=False)
        return self.tree_.compute_log_odds(values)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: ArrayLike) -> np.ndarray:
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
