"""Summary statistics of the benchmark: median AUCs, paired tests and wins by classifier."""

from typing import NamedTuple

import numpy as np
from scipy.stats import wilcoxon

from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.dataset import CLINICAL, CLINICAL_SUFFIX
from gpudcis.mammography.protocol import Trial

SIGNIFICANCE_LEVEL = 0.05


class FeatureSetRuns:
    """Every run's trials of one feature set; all runs list the variants and classifiers in one order."""

    def __init__(self, trials: list[list[Trial]]) -> None:
        self.trials = trials
        self._aucs = np.array([[trial.auc for trial in run] for run in trials])
        self.nested_choices = np.array([[trial.tuning_auc for trial in run] for run in trials]).argmax(axis=1)
        self.nested_aucs = self._aucs[np.arange(len(trials)), self.nested_choices]
        self.best, self.best_aucs = self.select_best_on_test()

    def select_best_on_test(self, classifier: str | None = None) -> tuple[Trial, np.ndarray]:
        """Return the trial with the highest median test AUC (ties by mean), and its AUC in each run."""
        candidates = [i for i, trial in enumerate(self.trials[0]) if classifier in (None, trial.classifier)]
        best = max(candidates, key=lambda i: (_compute_median(self._aucs[:, i]), self._aucs[:, i].mean()))
        return self.trials[0][best], self._aucs[:, best]


class RankingRow(NamedTuple):
    """One row of `ranking.csv`."""

    features: str
    median_auc: float
    nested_auc: float
    variant: str
    classifier: str
    p_vs_best: float | None  # against the first of its group
    p_vs_clinical: float | None
    p_vs_alone: float | None  # against the same descriptor without clinical data


def get_group(features: str) -> str:
    """Return the comparison group of the feature set `features`: alone, with clinical data, or clinical."""
    return "with clinical data" if features.endswith(CLINICAL_SUFFIX) else CLINICAL if features == CLINICAL else "alone"


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value of Wilcoxon's signed-rank test on paired AUCs."""
    difference = (first - second).round(8)
    difference = difference[difference != 0]
    # SciPy's default enumerates every sign pattern of a small tied sample, which takes seconds.
    method = "exact" if len(difference) <= 13 else "auto"
    return float(wilcoxon(difference, method=method).pvalue) if len(difference) else 1.0


def rank_feature_sets(results: dict[str, FeatureSetRuns]) -> list[RankingRow]:
    """Return one row for each feature set of `results`, by descending median AUC."""
    order = sorted(results, key=lambda name: -_compute_median(results[name].best_aucs))

    def compare_sets(name: str, other: str) -> float | None:
        if other == name or other not in results:
            return None
        return float(f"{compute_paired_p_value(results[name].best_aucs, results[other].best_aucs):.3g}")

    return [
        RankingRow(
            name,
            _compute_median(results[name].best_aucs),
            _compute_median(results[name].nested_aucs),
            results[name].best.variant,
            results[name].best.classifier,
            compare_sets(name, next(other for other in order if get_group(other) == get_group(name))),
            compare_sets(name, CLINICAL),
            compare_sets(name, name.removesuffix(CLINICAL_SUFFIX)),
        )
        for name in order
    ]


def compute_classifier_wins(results: dict[str, FeatureSetRuns]) -> dict[str, dict[str, float]]:
    """Return each classifier's fraction of the wins in each group; a win is not significantly worse than the best."""
    wins: dict[str, dict[str, int]] = {}
    for name, runs in results.items():
        if name != CLINICAL or len(results) == 1:
            counts = wins.setdefault(get_group(name), dict.fromkeys(CLASSIFIERS, 0))
            for classifier in CLASSIFIERS:
                counts[classifier] += (
                    compute_paired_p_value(runs.select_best_on_test(classifier)[1], runs.best_aucs) > SIGNIFICANCE_LEVEL
                )
    return {
        group: {classifier: round(count / sum(counts.values()), 4) for classifier, count in counts.items()}
        for group, counts in wins.items()
    }


def _compute_median(aucs: np.ndarray) -> float:
    return round(float(np.median(aucs)), 6)
