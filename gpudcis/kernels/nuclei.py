"""Nuclear morphometry: the size, shape and chromatin of each nucleus, and its arrangement among its neighbours."""

from functools import cache

import numpy as np

from gpudcis.kernels.circles import RADII_PX
from gpudcis.kernels.colour import CX, DENSITY, NUCLEAR
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import configure_item_threads
from gpudcis.kernels.nearest import find_nearest_points
from gpudcis.kernels.nucleus_finder import find_nuclei
from gpudcis.kernels.smoothing import BLUR_BITS, blur_plane

RAY_COUNT, SAMPLE_COUNT = 16, 14
SAMPLES_PER_RADIUS = 7
NEIGHBOUR_COUNT, SEARCH_RADIUS_PX = 6, 26
SCORE_WEIGHT_EXPONENT = 4
"""A nucleus is weighted by its score to this power, because low scores are mostly specks and cytoplasm."""
_EDGE_PRIOR = np.rint(
    16 * np.exp(-0.5 * ((np.arange(1.5, SAMPLE_COUNT - 1) / SAMPLES_PER_RADIUS - 1.0) / 0.45) ** 2)
).astype(np.int32)
"""The weight of a density drop at each interior sample; it peaks at the circle radius."""
_SECOND_HARMONIC = np.stack([wave(np.arange(RAY_COUNT) * 4 * np.pi / RAY_COUNT) for wave in (np.cos, np.sin)])
_MORPHOMETRY_COUNT = 15

NUCLEUS_FEATURE_NAMES = (
    "score",
    "radius",
    "circle_radius",
    "elongation",
    "irregularity",
    "darkness",
    "contrast",
    "chromatin",
    "clearing",
    "edge",
    "hue",
    "cytoplasm_density",
    "cytoplasm_hue",
    "nearest",
    "spacing",
    "spacing_spread",
    "crowding",
    "alignment",
    "size_spread",
    "darkness_spread",
    "local_radius",
)


def measure_nuclei(device: Device, hsd: Array, half_hsd: Array, zones: Array) -> tuple[Array, Array, Array]:
    """Detect and measure the nuclei where int32 `zones` is not -1.

    `hsd` is uint8 [4, H, W] and `half_hsd` is the same at half resolution, about 1 µm/px. Returns the y and x
    coordinates [n] and float32 features [n, len(NUCLEUS_FEATURE_NAMES)]. Coordinates and lengths are in pixels of
    `half_hsd`.
    """
    xp = device.xp
    y, x, radius_index, score = find_nuclei(device, half_hsd[NUCLEAR], zones)
    if not len(y):
        return y, x, xp.empty((0, len(NUCLEUS_FEATURE_NAMES)), np.float32)
    blurred = blur_plane(device, hsd[NUCLEAR], 1.0)
    neighbour_indices = find_nearest_points(device, y, x, half_hsd.shape[1:], NEIGHBOUR_COUNT, SEARCH_RADIUS_PX)
    if not device.cuda:
        features = _measure_morphometry(hsd, blurred, y, x, radius_index) | {"score": score}
        features |= _measure_arrangement(features, y, x, neighbour_indices)
        return y, x, np.stack([features[name] for name in NUCLEUS_FEATURE_NAMES], axis=1).astype(np.float32)
    nucleus_count, launch_config = len(y), configure_item_threads(len(y))
    morphometry, output = (
        xp.empty((nucleus_count, _MORPHOMETRY_COUNT), np.float64),
        xp.empty((nucleus_count, len(NUCLEUS_FEATURE_NAMES)), np.float32),
    )
    tables = map(device.upload_constant, (_build_ray_offsets(), _EDGE_PRIOR, np.array(RADII_PX), _SECOND_HARMONIC))
    device.launch(
        "nuclei.measure_morphometry",
        *launch_config,
        hsd,
        blurred,
        *blurred.shape,
        y,
        x,
        radius_index,
        score,
        nucleus_count,
        *tables,
        morphometry,
    )
    device.launch(
        "nuclei.measure_arrangement", *launch_config, morphometry, y, x, nucleus_count, neighbour_indices, output
    )
    return y, x, output


@cache
def _build_ray_offsets() -> np.ndarray:
    """Return int32 [2, radii, rays, samples]: full-resolution (dy, dx) from the corner of a half-resolution pixel.

    Each ray extends to twice the circle radius.
    """
    angles = np.arange(RAY_COUNT) * 2 * np.pi / RAY_COUNT
    lengths = np.outer(RADII_PX, np.arange(SAMPLE_COUNT) + 0.5) * 2 / SAMPLES_PER_RADIUS
    return np.floor(np.stack([np.sin(angles), np.cos(angles)])[:, None, :, None] * lengths[:, None] + 1).astype(
        np.int32
    )


def _measure_morphometry(
    hsd: np.ndarray, blurred: np.ndarray, y: np.ndarray, x: np.ndarray, radius_index: np.ndarray
) -> dict[str, np.ndarray]:
    """Cast rays from each centre; the nuclear membrane is at the steepest density drop on each ray."""
    (height, width), (dy, dx) = blurred.shape, _build_ray_offsets()
    rows = (2 * y.astype(np.int32)[:, None, None] + dy[radius_index]).clip(0, height - 1)
    flat_indices = rows * width + (2 * x.astype(np.int32)[:, None, None] + dx[radius_index]).clip(0, width - 1)
    rays = blurred.reshape(-1).take(flat_indices)
    drops = (rays[..., :-2] - rays[..., 2:]).astype(np.int32)
    edge = (drops * _EDGE_PRIOR).argmax(axis=2) + 1
    previous_edge, next_edge = np.roll(edge, 1, axis=1), np.roll(edge, -1, axis=1)
    edge = np.maximum(np.minimum(previous_edge, next_edge), np.minimum(np.maximum(previous_edge, next_edge), edge))
    circle_radius = np.asarray(RADII_PX)[radius_index]
    mean_edge = edge.mean(axis=1) + 0.5
    axis_cosine, axis_sine = (2 * (edge * wave).mean(axis=1) / mean_edge for wave in _SECOND_HARMONIC)
    elongation = np.hypot(axis_cosine, axis_sine)

    values = (rays >> BLUR_BITS).astype(np.int32)
    sample_indices = np.arange(SAMPLE_COUNT, dtype=np.int32)
    weights = (sample_indices < edge[..., None]) * (2 * sample_indices + 1)  # Annulus area.
    total_weight = weights.sum(axis=(1, 2))
    weights *= values
    darkness = weights.sum(axis=(1, 2)) / total_weight
    variance = np.maximum((weights * values).sum(axis=(1, 2)) / total_weight - darkness**2, 0)

    def sample_rays(ray_values: np.ndarray, samples: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ray_values, samples.clip(0, SAMPLE_COUNT - 1)[..., None], axis=2)[..., 0]

    cytoplasm_indices = sample_rays(flat_indices, edge + 3)
    normaliser = darkness + 10
    return {
        "radius": mean_edge * circle_radius / SAMPLES_PER_RADIUS,
        "circle_radius": circle_radius,
        "elongation": elongation,
        "irregularity": np.sqrt(np.maximum(edge.var(axis=1) / mean_edge**2 - elongation**2 / 2, 1e-4)),
        "darkness": darkness,
        "contrast": (darkness - sample_rays(values, edge + 3).mean(axis=1)) / normaliser,
        "chromatin": np.sqrt(variance) / normaliser,
        "clearing": (sample_rays(values, edge - 2).mean(axis=1) - values[:, :, :3].mean(axis=(1, 2))) / normaliser,
        "edge": (sample_rays(values, edge - 1) - sample_rays(values, edge + 1)).mean(axis=1) / normaliser,
        "hue": hsd[CX].reshape(-1).take(flat_indices[:, :, 2]).mean(axis=1),
        "cytoplasm_density": hsd[DENSITY].reshape(-1).take(cytoplasm_indices).mean(axis=1),
        "cytoplasm_hue": hsd[CX].reshape(-1).take(cytoplasm_indices).mean(axis=1),
        "axis_cosine": axis_cosine,
        "axis_sine": axis_sine,
    }


def _measure_arrangement(
    features: dict[str, np.ndarray], y: np.ndarray, x: np.ndarray, neighbour_indices: np.ndarray
) -> dict[str, np.ndarray]:
    """Measure spacing and uniformity: DCIS nuclei are alike and evenly spaced; those of usual hyperplasia are not."""
    distances = np.hypot(
        (y[neighbour_indices] - y[:, None]).astype(float), (x[neighbour_indices] - x[:, None]).astype(float)
    )
    distances = np.where(distances > 0, distances, SEARCH_RADIUS_PX)
    group = np.concatenate([np.arange(len(y))[:, None], neighbour_indices], axis=1)
    radii, darkness = features["radius"][group], features["darkness"][group]
    weights = features["score"][group] ** SCORE_WEIGHT_EXPONENT
    weights /= weights.sum(axis=1, keepdims=True)
    radius, mean_darkness = (weights * radii).sum(axis=1), (weights * darkness).sum(axis=1)
    spacing = distances[:, :4].mean(axis=1)
    return {
        "nearest": distances[:, 0],
        "spacing": spacing,
        "spacing_spread": distances.std(axis=1) / distances.mean(axis=1),
        "crowding": radius / spacing,
        "alignment": np.hypot(features["axis_cosine"][group].mean(axis=1), features["axis_sine"][group].mean(axis=1))
        / (features["elongation"][group].mean(axis=1) + 0.01),
        "size_spread": np.sqrt((weights * (radii - radius[:, None]) ** 2).sum(axis=1)) / radius,
        "darkness_spread": np.sqrt((weights * (darkness - mean_darkness[:, None]) ** 2).sum(axis=1))
        / (mean_darkness + 10),
        "local_radius": radius,
    }
