"""Simulated artefacts on training crops. Images hold normalised optical densities, so stacked layers add up."""

from collections.abc import Callable

import cv2
import numpy as np

from gpudcis.training.network.labels import BLOOD, CAUTERY, DCIS, DEBRIS, FOLD, INVASIVE, STROMA

type _Overlay = tuple[np.ndarray, np.ndarray]
"""The changed image, and its float32 opacity."""
_MIN_TISSUE_DENSITY = 25
_BLOOD_DENSITIES = np.array([75, 165, 175])


def add_artifact(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return square uint8 `image` [H, H, 3] with one random artefact, and its coarser uint16 `labels` to match."""
    simulate, label, _ = _SIMULATORS[rng.choice(len(_SIMULATORS), p=[fraction for *_, fraction in _SIMULATORS])]
    if simulate is _simulate_tearing and np.isin(labels, (DCIS, INVASIVE)).any():
        return image, labels
    changed, opacity = simulate(image, rng)
    image = cv2.blendLinear(changed, image, opacity, 1 - opacity)
    coverage, density = (
        cv2.resize(plane, labels.shape, interpolation=cv2.INTER_AREA) for plane in (opacity, image[..., 1])
    )
    labels = np.where(coverage > 0.1, labels | label, labels)
    labels[(coverage > 0.7) & ((density > _MIN_TISSUE_DENSITY) | bool(label & STROMA))] = label
    return image, labels


def _generate_noise(size: int, rng: np.random.Generator, *octaves: tuple[int, float]) -> np.ndarray:
    """Return float32 [size, size] smooth noise; each octave is a number of samples across, and an amplitude."""
    planes = (rng.normal(0, amplitude, (count, count)).astype(np.float32) for count, amplitude in octaves)
    return np.sum([cv2.resize(plane, (size, size), interpolation=cv2.INTER_CUBIC) for plane in planes], axis=0)


def _generate_curve_distances(size: int, angle: float, rng: np.random.Generator) -> np.ndarray:
    """Return each pixel's signed distance from a random wavy line whose normal is at `angle`."""
    y, x = np.ogrid[:size, :size]
    distances = (x - size / 2) * np.cos(angle) + (y - size / 2) * np.sin(angle) + rng.uniform(-80, 80)
    return distances.astype(np.float32) + _generate_noise(size, rng, (4, 8))


def _add_densities(image: np.ndarray, weight: float, densities: np.ndarray) -> np.ndarray:
    return cv2.transform(image, np.column_stack([weight * np.eye(3), densities]))


def _sample_pigment(rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(60, 240) * np.exp(rng.normal(0, 0.35, 3))


def _simulate_fold(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    distances = _generate_curve_distances(len(image), rng.uniform(0, np.pi), rng)
    layer = cv2.GaussianBlur(np.roll(image[::-1], rng.integers(len(image)), 1), (0, 0), rng.uniform(0.6, 2))
    opacity = np.clip((rng.uniform(6, 40) - np.abs(distances)) / 2, 0, 1)
    return cv2.addWeighted(image, 1, layer, rng.uniform(0.9, 2), 0), opacity


def _simulate_cautery(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    angle, kernel = rng.uniform(0, np.pi), np.zeros((15, 15), np.float32)
    offset = rng.uniform(3, 7) * np.array([np.sin(angle), -np.cos(angle)])
    cv2.line(kernel, (7.5 - offset).astype(int).tolist(), (7.5 + offset).astype(int).tolist(), (1,), 2)
    smeared = cv2.filter2D(image, -1, kernel / kernel.sum())
    darkened = _add_densities(smeared, rng.uniform(0.3, 0.7), rng.uniform(70, 130) * np.exp(rng.normal(0, 0.15, 3)))
    return darkened, np.clip(_generate_curve_distances(len(image), angle, rng) / 30, 0, 1)


def _simulate_debris(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    noise = _generate_noise(len(image), rng, (5, 1), (24, 0.5), (64, 0.3))
    opacity = cv2.GaussianBlur(
        np.clip((noise - rng.uniform(0.3, 1.2)) * 5, 0, 1), (0, 0), float(rng.choice([0.3, 0.3, 2, 5]))
    )
    return _add_densities(image, 1, _sample_pigment(rng)), opacity


def _simulate_blood(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    size, count = len(image), int(rng.uniform(0.01, 0.06) * image.size / 3)
    centres = np.zeros((size, size), np.float32)
    centres[tuple(rng.integers(size, size=(2, count)))] = rng.uniform(0.5, 1.2, count)
    cells = cv2.GaussianBlur(cv2.dilate(centres, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))), (0, 0), 0.7)
    densities = _BLOOD_DENSITIES * np.exp(rng.normal(-0.15, 0.25) + rng.normal(0, 0.15, 3))
    blood = cv2.merge([cv2.convertScaleAbs(cells, alpha=density) for density in densities])
    return blood, np.clip((_generate_noise(size, rng, (4, 1), (16, 0.3)) - rng.uniform(0, 0.7)) * 8, 0, 1)


def _simulate_edge(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    distances = _generate_curve_distances(len(image), rng.uniform(0, 2 * np.pi), rng)
    return np.zeros_like(image), np.clip(distances + _generate_noise(len(image), rng, (24, 4)) - 30, 0, 1)


def _simulate_tearing(image: np.ndarray, rng: np.random.Generator) -> _Overlay:
    """Break the tissue into fragments, some with ink on their edges: these otherwise resemble discohesive DCIS."""
    noise = _generate_noise(len(image), rng, (8, 1), (int(rng.integers(16, 48)), 0.9), (80, 0.5)) - rng.uniform(
        -0.5, 0.6
    )
    ink = np.clip(1.5 - 4 * np.abs(noise - 0.3), 0, 1) * (rng.random() < 0.4)
    inked = cv2.merge([cv2.convertScaleAbs(ink, alpha=density) for density in _sample_pigment(rng)])
    return inked, np.clip(noise * 6, 0, 1)


_SIMULATORS: tuple[tuple[Callable[[np.ndarray, np.random.Generator], _Overlay], int, float], ...] = (
    (_simulate_fold, FOLD, 0.2),
    (_simulate_cautery, CAUTERY, 0.08),
    (_simulate_debris, DEBRIS, 0.14),
    (_simulate_blood, BLOOD, 0.14),
    (_simulate_edge, STROMA, 0.12),
    (_simulate_tearing, STROMA | DEBRIS, 0.32),
)
"""Each simulator, the label of what it covers, and its fraction of the artefacts."""
