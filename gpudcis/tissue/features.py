"""The superpixel features that the two tissue forests use."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels import colour
from gpudcis.kernels.circles import compute_nucleus_planes
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.lbp import LBP_CODE_COUNT, compute_lbp
from gpudcis.kernels.neighbourhood import compute_neighbour_mean, compute_neighbour_std, find_neighbours
from gpudcis.kernels.slic import Superpixels
from gpudcis.kernels.smoothing import blur_to_uint8, halve_resolution
from gpudcis.kernels.statistics import MEAN_INDEX, STATISTIC_NAMES, compute_histograms, compute_statistics
from gpudcis.kernels.structures import compute_structure_planes

_CHANNELS = ("cx", "cy", "density")
_STRUCTURES = ("nuclear", "spots_2um", "spots_4um", "spots_8um", "roundness", "streaks")
_NUCLEI = ("small_nuclei", "medium_nuclei", "large_nuclei")
_NUCLEUS_STATISTICS = ("max", "mean", "std")
_STRUCTURE_STATISTICS = ("max", "mean", "std", "q1", "q3")
_GRADIENTS = ("nuclear", "density")

LOCAL_FEATURE_NAMES = (
    *(f"{channel}.{name}" for channel in _CHANNELS for name in STATISTIC_NAMES),
    *(f"{channel}.lbp{code}" for channel in _CHANNELS for code in range(LBP_CODE_COUNT)),
    *(f"{plane}.{name}" for plane in _STRUCTURES for name in _STRUCTURE_STATISTICS),
    *(f"{plane}.{name}" for plane in _NUCLEI for name in _NUCLEUS_STATISTICS),
    *(f"nuclear.coarse_lbp{code}" for code in range(LBP_CODE_COUNT)),
    *(f"{plane}.{name}" for name in ("gradient", "coherence") for plane in _GRADIENTS),
)
_SECOND_RING_COLUMNS = [
    index
    for index, name in enumerate(LOCAL_FEATURE_NAMES)
    if name.endswith((".mean", ".std", ".gradient", ".coherence"))
]
MIDDLE_FEATURE_NAMES = (
    *LOCAL_FEATURE_NAMES,
    *(f"neighbours_{pool}.{name}" for pool in ("mean", "std") for name in LOCAL_FEATURE_NAMES),
    *(f"second_ring_mean.{LOCAL_FEATURE_NAMES[index]}" for index in _SECOND_RING_COLUMNS),
)
FINE_FEATURE_NAMES = (*LOCAL_FEATURE_NAMES, *(f"parent.{name}" for name in MIDDLE_FEATURE_NAMES))


class FeaturePlanes(NamedTuple):
    """Stacks of uint8 planes. `hsd` and `patterns` have the input's resolution; the rest, like the labels, half."""

    hsd: Array
    patterns: Array
    smooth: Array
    structures: Array
    nuclei: Array
    gradients: Array
    coarse_patterns: Array


def compute_feature_planes(device: Device, rgb: Array, densities: Array, gains: Array) -> FeaturePlanes:
    """Return the planes of uint8 (height, width, 3) `rgb`, normalised by a `Stain`'s `densities` and `gains`."""
    hsd = colour.convert_to_hsd(device, rgb, densities, gains)
    halved = halve_resolution(device, hsd)
    structures = compute_structure_planes(device, halved[colour.NUCLEAR], halved[colour.DENSITY])
    return FeaturePlanes(
        hsd=hsd[:3],
        patterns=compute_lbp(device, hsd[:3], 1),
        smooth=blur_to_uint8(device, halved[:3], 1.2),
        structures=structures.shapes,
        nuclei=compute_nucleus_planes(device, hsd[colour.NUCLEAR]),
        gradients=structures.gradients,
        coarse_patterns=compute_lbp(device, structures.blurred, 2),
    )


def compute_local_features(
    device: Device, planes: FeaturePlanes, superpixels: Superpixels, selected_labels: Array
) -> Array:
    """Return the float32 `LOCAL_FEATURE_NAMES`, one row per item of `selected_labels`."""
    xp = device.xp

    def select_statistics(stack: Array, names: tuple[str, ...]) -> Array:
        columns = device.upload_constant(np.array([STATISTIC_NAMES.index(name) for name in names]))
        return compute_statistics(device, superpixels, selected_labels, stack).take(columns, axis=2)

    gradient_means = compute_statistics(device, superpixels, selected_labels, planes.gradients)[:, :, MEAN_INDEX]
    length, squares = gradient_means[:, 0::3], xp.square(gradient_means - 128)
    parts = [
        compute_statistics(device, superpixels, selected_labels, planes.hsd),
        compute_histograms(device, superpixels, selected_labels, planes.patterns, LBP_CODE_COUNT),
        select_statistics(planes.structures, _STRUCTURE_STATISTICS),
        select_statistics(planes.nuclei, _NUCLEUS_STATISTICS),
        compute_histograms(device, superpixels, selected_labels, planes.coarse_patterns, LBP_CODE_COUNT),
        length,
        xp.sqrt(squares[:, 1::3] + squares[:, 2::3]) / length,
    ]
    return xp.concatenate([part.reshape(len(selected_labels), -1) for part in parts], axis=1)


def append_context_features(
    device: Device, local_features: Array, superpixels: Superpixels, selected_labels: Array
) -> Array:
    """Return the float32 `MIDDLE_FEATURE_NAMES`: `local_features`, then their statistics over the neighbours."""
    first_ring, second_ring = (find_neighbours(device, superpixels, selected_labels, distance) for distance in (1, 2))
    mean = compute_neighbour_mean(device, local_features, first_ring)
    parts = [
        local_features,
        mean,
        compute_neighbour_std(device, local_features, first_ring, mean),
        compute_neighbour_mean(
            device, local_features.take(device.upload_constant(np.array(_SECOND_RING_COLUMNS)), axis=1), second_ring
        ),
    ]
    return device.xp.concatenate(parts, axis=1)
