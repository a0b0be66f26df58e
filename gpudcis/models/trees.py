"""Tree ensembles: stored as Treelite checkpoints, and evaluated by `kernels.trees`."""

import lzma
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import treelite

from gpudcis.errors import InputError
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.trees import FlatTrees, sum_leaf_values

_LESS_THAN = 2
"""Treelite's code for the comparison `<`. The other that trainers use is `<=`."""


class TreeEnsemble:
    """A random forest or binary boosted trees. Thread-safe. Raises `InputError` for any other kind of `model`."""

    def __init__(self, model: treelite.Model) -> None:
        header = model.get_header_accessor()
        postprocessor = header.get_field("postprocessor")
        if postprocessor not in ("identity", "identity_multiclass", "sigmoid"):
            raise InputError(f"a tree model with the output function {postprocessor} is not supported")
        self._model, self._is_boosted = model, postprocessor == "sigmoid"
        self._divisor = model.num_tree if header.get_field("average_tree_output")[0] else 1
        self._base_score = float(header.get_field("base_scores")[0])
        self._host_trees = _flatten_trees(model, int(header.get_field("leaf_vector_shape")[-1]))
        self._trees_by_device: dict[Device, FlatTrees] = {}

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """Convert a fitted scikit-learn `estimator`."""
        return cls(treelite.sklearn.import_model(estimator))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the output of `to_bytes`."""
        return cls(treelite.Model.deserialize_bytes(lzma.decompress(content)))

    def to_bytes(self) -> bytes:
        """Return the checkpoint, compressed with xz."""
        return lzma.compress(self._model.serialize_bytes(), preset=2)

    def predict_probabilities(self, device: Device, features: Array) -> Array:
        """Return float32 [n, classes] probabilities for [n, features] `features`, both on `device`."""
        xp = device.xp
        if device not in self._trees_by_device:
            trees = FlatTrees(*map(xp.asarray, self._host_trees))
            device.synchronise()  # Other streams will read them.
            self._trees_by_device.setdefault(device, trees)
        sums = sum_leaf_values(device, self._trees_by_device[device], xp.ascontiguousarray(features, np.float32))
        output = sums / self._divisor
        if self._is_boosted:
            output = 1 / (1 + xp.exp(-(output + self._base_score)))
        output = output.astype(np.float32)
        return xp.concatenate([1 - output, output], axis=1) if output.shape[1] == 1 else output


def _flatten_trees(model: treelite.Model, output_count: int) -> FlatTrees:
    trees = [_flatten_tree(model.get_tree_accessor(index).get_field, output_count) for index in range(model.num_tree)]
    node_counts = [len(nodes) for nodes, _ in trees]
    roots = np.cumsum([0, *node_counts[:-1]], dtype=np.int32)
    nodes, values = map(np.concatenate, zip(*trees, strict=True))
    nodes[:, 2] += np.repeat(roots, node_counts)
    return FlatTrees(nodes, values, roots)


def _flatten_tree(get_field: Callable[[str], Any], output_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one tree's rows of `FlatTrees.nodes` and `FlatTrees.values`, with children counted from its root."""
    left, right = get_field("cleft"), get_field("cright")
    order = np.append(0, np.column_stack([left, right])[left >= 0])
    is_leaf, first_child = left[order] < 0, 2 * np.cumsum(left >= 0)[order] - 1
    # The largest float32 that goes left, so that float32 features take the branches of the exact threshold.
    exact = np.where(is_leaf, np.inf, np.minimum(get_field("threshold")[order], np.finfo(np.float32).max))
    thresholds = exact.astype(np.float32)
    goes_right = (thresholds > exact) | ((thresholds == exact) & (get_field("cmp")[order] == _LESS_THAN))
    thresholds = np.where(goes_right & ~is_leaf, np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
    columns = [
        thresholds.view(np.int32),
        np.where(is_leaf, 0, get_field("split_index")[order]),
        np.where(is_leaf, np.arange(len(order)), first_child),
        ~is_leaf & (get_field("default_left")[order] == 0),
    ]
    values, leaves = np.zeros((len(order), output_count)), order[is_leaf, None]
    if len(vectors := get_field("leaf_vector")):
        values[is_leaf] = vectors[get_field("leaf_vector_begin")[leaves].astype(int) + np.arange(output_count)]
    else:
        values[is_leaf] = get_field("leaf_value")[leaves]
    return np.column_stack(columns).astype(np.int32), values
