"""Evaluation of decision tree ensembles."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_warps

_BATCH_ROWS = 96
"""Rows that descend a tree together on the CPU, so that their memory accesses overlap."""
_STEPS_PER_VISIT = 4


class FlatTrees(NamedTuple):
    """The nodes of all trees of an ensemble in one table, with siblings adjacent.

    A row goes to the second child if its feature exceeds the threshold. A leaf is its own first child and has an
    infinite threshold.
    """

    nodes: Array
    """int32 [N, 4]: the bits of the float32 threshold, the feature, the first child, and 1 if NaN takes the second."""
    values: Array
    """float64 [N, outputs], of which only the leaves' rows are read. There are at most 32 outputs."""
    roots: Array
    """int32 [trees]."""


def sum_leaf_values(device: Device, trees: FlatTrees, features: Array) -> Array:
    """Return float64 [n, outputs]: for each row of float32 `features` [n, F], its leaf values added in tree order."""
    output_count = trees.values.shape[1]
    if device.cuda:
        sums = device.xp.empty((len(features), output_count), np.float64)
        sizes = len(trees.roots), output_count, *features.shape
        device.launch("trees.sum_leaf_values", *configure_item_warps(len(features)), *trees, features, *sizes, sums)
        return sums
    sums, features = np.zeros((len(features), output_count)), np.ascontiguousarray(features)
    nodes = trees.nodes
    if np.isnan(features.min(initial=0)):
        # Each node reads the copy of its feature in which NaN is replaced by a value that takes its default child.
        nodes = nodes + nodes[:, 3:] * np.array([0, features.shape[1], 0, 0], np.int32)
        features = np.hstack([np.where(np.isnan(features), np.float32(end), features) for end in (-np.inf, np.inf)])
    current, active_rows = np.empty((2, _BATCH_ROWS), np.int32)
    _sum_leaf_values(nodes, nodes.view(np.float32), trees.values, trees.roots, features, current, active_rows, sums)
    return sums


@compile_cpu_kernel
def _sum_leaf_values(
    nodes: np.ndarray,
    thresholds: np.ndarray,
    values: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    current: np.ndarray,
    active_rows: np.ndarray,
    sums: np.ndarray,
) -> None:
    (total_rows, feature_count), output_count = features.shape, sums.shape[1]
    for first_row in range(0, total_rows, _BATCH_ROWS):
        row_count = min(_BATCH_ROWS, total_rows - first_row)
        for root in roots:
            for row in range(row_count):
                current[row], active_rows[row] = root, row
            active_count = row_count
            while active_count:
                remaining_count = 0
                for index in range(active_count):
                    row = simd.get_item(active_rows, index)
                    node, row_start = np.int64(simd.get_item(current, row)), (first_row + row) * feature_count
                    for _ in range(_STEPS_PER_VISIT):
                        value = simd.get_item(features, row_start + simd.get_item(nodes, 4 * node + 1))
                        node = simd.get_item(nodes, 4 * node + 2) + (value > simd.get_item(thresholds, 4 * node))
                    simd.set_item(current, row, node)
                    simd.set_item(active_rows, remaining_count, row)
                    remaining_count += simd.get_item(nodes, 4 * node + 2) != node
                active_count = remaining_count
            for row in range(row_count):
                entry, leaf = (first_row + row) * output_count, simd.get_item(current, row) * output_count
                if output_count == 4:  # The tissue forests.
                    simd.store(sums, entry, simd.load(sums, entry, 4) + simd.load(values, leaf, 4), 4)
                    continue
                for output in range(output_count):
                    total = simd.get_item(sums, entry + output) + simd.get_item(values, leaf + output)
                    simd.set_item(sums, entry + output, total)
