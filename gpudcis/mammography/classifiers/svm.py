"""The linear support vector machine for several values of C at once.

An interior-point method needs about a dozen iterations for any C, whereas LIBSVM's run time grows with C.
"""

import numpy as np

TOLERANCE = 1e-7
MAX_ITERATIONS = 60


def fit_linear_svms(values: np.ndarray, positive: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return [costs, features + 1]: the weights and intercept that minimize |w|² / 2 + C × the summed hinge loss."""
    row_count, feature_count = values.shape
    if feature_count > row_count:  # the weights lie in the span of the rows
        basis, reduced = np.linalg.qr(values.T)
        planes = fit_linear_svms(reduced.T, positive, costs)
        return np.column_stack([planes[:, :-1] @ basis.T, planes[:, -1]])
    signed_rows = np.column_stack([values, np.ones(row_count)]) * np.where(positive, 1.0, -1.0)[:, None]
    planes = np.zeros((len(costs), feature_count + 1))
    # For each C and row: the surplus and the slack of the margin constraint, and their Lagrange multipliers.
    slack = np.ones((len(costs), 2, row_count))
    dual = slack * costs[:, None, None] / 2
    for _ in range(MAX_ITERATIONS):
        gap = (slack * dual).sum(axis=(1, 2))
        loss = (planes[:, :-1] ** 2).sum(axis=1) / 2 + costs * slack[:, 1].sum(axis=1)
        unsolved = gap > TOLERANCE * loss
        if not unsolved.any():
            break
        planes[unsolved], slack[unsolved], dual[unsolved] = _take_newton_step(
            signed_rows, planes[unsolved], slack[unsolved], dual[unsolved]
        )
    return planes


def _take_newton_step(
    signed_rows: np.ndarray, planes: np.ndarray, slack: np.ndarray, dual: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Take one predictor-corrector step (Mehrotra 1992). The two multipliers of a row always sum to C."""
    penalised = np.append(np.ones(signed_rows.shape[1] - 1), 0)
    ratio = slack / dual
    weight = 1 / ratio.sum(axis=1)
    hessian = (signed_rows.T * weight[:, None]) @ signed_rows + np.diag(penalised)
    stationarity = dual[:, 0] @ signed_rows - planes * penalised
    primal_residual = 1 + slack[:, 0] - slack[:, 1] - planes @ signed_rows.T
    dual_signs = np.array([[1.0], [-1.0]])

    def solve_direction(target: np.ndarray | float) -> tuple[np.ndarray, ...]:
        complementarity = target / dual - slack
        residual = primal_residual + complementarity[:, 0] - complementarity[:, 1]
        plane_step = np.linalg.solve(hessian, (stationarity + (weight * residual) @ signed_rows)[..., None])[..., 0]
        dual_step = (weight * (residual - plane_step @ signed_rows.T))[:, None] * dual_signs
        slack_step = complementarity - ratio * dual_step
        max_decrease = -np.minimum(slack_step / slack, dual_step / dual).min(axis=(1, 2), keepdims=True)
        step_length = 1 / np.maximum(max_decrease / 0.99, 1)
        return plane_step, slack_step, dual_step, step_length

    _, slack_step, dual_step, step_length = solve_direction(0.0)
    gap = (slack * dual).mean(axis=(1, 2), keepdims=True)
    predicted_gap = ((slack + step_length * slack_step) * (dual + step_length * dual_step)).mean(
        axis=(1, 2), keepdims=True
    )
    plane_step, slack_step, dual_step, step_length = solve_direction(
        (predicted_gap / gap) ** 3 * gap - slack_step * dual_step
    )
    return planes + step_length[:, 0] * plane_step, slack + step_length * slack_step, dual + step_length * dual_step
