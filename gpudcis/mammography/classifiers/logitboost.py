"""Two-class LogitBoost with single-feature linear regressions (Friedman, Hastie and Tibshirani 2000)."""

import numpy as np
from numba import njit

MAX_RESPONSE = 3.0  # clips the working response of a misclassified row


@njit(cache=True)
def run_logitboost(
    values: np.ndarray, labels: np.ndarray, rows: np.ndarray, model: np.ndarray, iteration_count: int
) -> int:
    """Update `model` (coefficients, then intercept) in place on `rows` of `values`; return the misclassified count."""
    feature_count = values.shape[1]
    log_odds = np.empty(len(rows))
    for i, row in enumerate(rows):
        log_odds[i] = model[feature_count]
        for feature in range(feature_count):
            log_odds[i] += model[feature] * values[row, feature]
    sum_x, sum_xx, sum_xz = np.empty(feature_count), np.empty(feature_count), np.empty(feature_count)
    for _ in range(iteration_count if len(rows) else 0):
        origin = values[rows[0]]  # shifting by one row preserves precision, and makes constant features sum to 0
        sum_x[:] = sum_xx[:] = sum_xz[:] = 0.0
        sum_w = sum_z = 0.0
        for i, row in enumerate(rows):
            sign = 2.0 * labels[row] - 1
            error_probability = 1 / (1 + np.exp(min(sign * log_odds[i], 30.0)))
            weight = error_probability * max(1 - error_probability, 1 / MAX_RESPONSE)
            residual = sign * error_probability  # the weight times the working response
            sum_w += weight
            sum_z += residual
            for feature in range(feature_count):
                x = values[row, feature] - origin[feature]
                sum_x[feature] += weight * x
                sum_xx[feature] += weight * x * x
                sum_xz[feature] += residual * x
        best_feature, slope, best_gain = 0, 0.0, 0.0
        for feature in range(feature_count):
            variance = sum_xx[feature] - sum_x[feature] * sum_x[feature] / sum_w
            covariance = sum_xz[feature] - sum_x[feature] * sum_z / sum_w
            if variance > 1e-9 * sum_xx[feature] and covariance * covariance > best_gain * variance:
                best_feature, slope, best_gain = feature, covariance / variance, covariance * covariance / variance
        intercept = (sum_z - slope * sum_x[best_feature]) / sum_w - slope * origin[best_feature]
        model[best_feature] += slope
        model[feature_count] += intercept
        for i, row in enumerate(rows):
            log_odds[i] += slope * values[row, best_feature] + intercept
    error_count = 0
    for i, row in enumerate(rows):
        error_count += (log_odds[i] > 0) != (labels[row] == 1)
    return error_count
