"""Connected components and tables over labels, on the host. Each is one call that releases the GIL."""

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.launch import compile_cpu_kernel


@compile_cpu_kernel
def label_graph_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return each node's int32 component, numbered by lowest node. Each row of int32 `edges` connects its nodes."""
    parents = np.empty(node_count, np.int32)
    for node in range(node_count):
        parents[node] = node
    for edge in range(len(edges)):
        for column in range(1, edges.shape[1]):
            first, second = edges[edge, 0], edges[edge, column]
            while parents[first] != parents[second]:  # Rem's union-find: a parent is never above its child.
                if parents[first] < parents[second]:
                    first, second = second, first
                parent = parents[first]
                parents[first], first = parents[second], parent
    component_count = 0
    for node in range(node_count):
        is_root = parents[node] == node
        parents[node] = component_count if is_root else parents[parents[node]]
        component_count += is_root
    return parents


@compile_cpu_kernel
def label_pixels_above(values: np.ndarray, threshold: np.float32, labels: np.ndarray) -> int:
    """Write the 8-connected components of `values > threshold` to `labels`, from 1; return the highest label."""
    height, width = values.shape
    runs = np.empty((height * (width // 2 + 1), 2), np.int32)
    edges = np.empty((2 * len(runs), 2), np.int32)
    run_count = edge_count = above = 0
    for y in range(height):
        row_start, index, row_end = run_count, y * width, (y + 1) * width
        while index < row_end:
            start = index
            while index < row_end and simd.get_item(values, index) > threshold:
                index += 1
            if index > start:
                runs[run_count, 0], runs[run_count, 1] = start, index
                while above < row_start and runs[above, 1] + width < start:
                    above += 1
                for other in range(above, row_start):
                    if runs[other, 0] + width > index:
                        break
                    edges[edge_count, 0], edges[edge_count, 1] = other, run_count
                    edge_count += 1
                run_count += 1
            index += 1
        above = row_start
    components, label_count = label_graph_components(run_count, edges[:edge_count]), 0
    for index in range(labels.size):
        simd.set_item(labels, index, 0)
    for run in range(run_count):
        label_count = max(label_count, components[run] + 1)
        for index in range(runs[run, 0], runs[run, 1]):
            simd.set_item(labels, index, components[run] + 1)
    return label_count


def count_labels(labels: np.ndarray, label_count: int, mask: np.ndarray) -> np.ndarray:
    """Return how often each of the int32 `labels`, all below `label_count`, occurs where `mask` is set."""
    counts = np.zeros(label_count, np.int64)
    _count_labels(labels, mask.view(np.uint8), counts)
    return counts


@compile_cpu_kernel
def _count_labels(labels: np.ndarray, mask: np.ndarray, counts: np.ndarray) -> None:
    current = total = 0
    for index in range(labels.size):
        if simd.get_item(labels, index) != current:
            counts[current] += total
            current, total = simd.get_item(labels, index), 0
        total += simd.get_item(mask, index) != 0
    counts[current] += total


def select_labels(labels: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return the uint8 mask `is_selected[labels]` for int32 `labels`."""
    mask = np.empty(labels.shape, np.uint8)
    _select_labels(labels, is_selected.view(np.uint8), mask)
    return mask


@compile_cpu_kernel
def _select_labels(labels: np.ndarray, is_selected: np.ndarray, mask: np.ndarray) -> None:
    for index in range(labels.size):
        simd.set_item(mask, index, simd.get_item(is_selected, simd.get_item(labels, index)))
