"""Haralick's 14 statistics of co-occurrence matrices, with entropies in bits."""

from typing import Any

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import WARP_SIZE

HARALICK_NAMES = (
    "energy",
    "contrast",
    "correlation",
    "variance",
    "homogeneity",
    "sum_average",
    "sum_variance",
    "sum_entropy",
    "entropy",
    "difference_variance",
    "difference_entropy",
    "information_1",
    "information_2",
    "maximal_correlation",
)


def compute_haralick_features(device: Device, counts: Array, selected_labels: Array) -> Array:
    """Return float32 [n, 14], ordered as HARALICK_NAMES, for the int32 `selected_labels` [n].

    `counts` is symmetric int32 [label_count, L, L]. Raises ValueError if L exceeds 32.
    """
    level_count = counts.shape[1]
    if level_count > WARP_SIZE:
        raise ValueError(f"counts has {level_count} grey levels (limit {WARP_SIZE})")
    if not device.cuda:
        return compute_haralick_on_host(np, counts[selected_labels]).astype(np.float32)
    output = device.xp.empty((len(selected_labels), len(HARALICK_NAMES)), np.float32)
    device.launch(
        "haralick.compute_features", (len(selected_labels),), (WARP_SIZE,), counts, selected_labels, level_count, output
    )
    return output


def compute_haralick_on_host(xp: Any, counts: Array) -> Array:
    """Return float64 [n, 14] for symmetric `counts` [n, L, L], using the array module `xp`."""
    matrix_count, level_count = counts.shape[:2]
    joint = counts / xp.maximum(counts.sum(axis=(1, 2), keepdims=True), 1)
    flat = joint.reshape(matrix_count, level_count * level_count)
    i, j = np.indices((level_count, level_count)).reshape(2, -1)
    grey, totals = xp.arange(level_count, dtype=np.float64), xp.arange(2 * level_count - 1, dtype=np.float64)
    marginal = joint.sum(axis=2)
    sums = flat @ xp.asarray(np.eye(2 * level_count - 1)[i + j])
    differences = flat @ xp.asarray(np.eye(level_count)[abs(i - j)])

    def compute_entropy(probabilities: Array) -> Array:
        return -(probabilities * xp.log2(xp.where(probabilities > 0, probabilities, 1))).sum(axis=1)

    def compute_variance(probabilities: Array, values: Array) -> Array:
        return (probabilities * (values - (probabilities @ values)[:, None]) ** 2).sum(axis=1)

    variance, contrast = compute_variance(marginal, grey), differences @ grey**2
    joint_entropy, marginal_entropy = compute_entropy(flat), compute_entropy(marginal)
    information = xp.maximum(2 * marginal_entropy - joint_entropy, 0)
    # Haralick's Q is similar to the square of this symmetric matrix, whose eigenvalues are cheaper to compute.
    root = xp.sqrt(xp.where(marginal > 0, marginal, 1))
    eigenvalues = xp.linalg.eigvalsh(joint / (root[:, :, None] * root[:, None, :]))
    columns = [
        (flat * flat).sum(axis=1),
        contrast,
        1 - contrast / xp.maximum(2 * variance, 1e-12),
        variance,
        differences @ (1 / (1 + grey**2)),
        sums @ totals,
        compute_variance(sums, totals),
        compute_entropy(sums),
        joint_entropy,
        compute_variance(differences, grey),
        compute_entropy(differences),
        -information / xp.maximum(marginal_entropy, 1e-12),
        xp.sqrt(1 - xp.exp(-2 * information)),
        xp.sort(xp.abs(eigenvalues), axis=1)[:, -2],
    ]
    return xp.stack(columns, axis=1)
