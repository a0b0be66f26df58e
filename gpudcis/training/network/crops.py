"""Random, augmented crops of the network's training tiles."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.errors import InputError
from gpudcis.models.network import NETWORK_STRIDE
from gpudcis.tissue.tissue_map import TARGET_DENSITY
from gpudcis.training.network.artifacts import add_artifact
from gpudcis.training.network.labels import BENIGN, DCIS, INVASIVE, STROMA
from gpudcis.training.sampling import SlideSample

CROP_PX = 256
BATCH_PIXEL_COUNT = 12 * CROP_PX**2
ARTIFACT_FRACTION = 0.17
GROUP_FRACTIONS = {"dcis": 0.25, "benign": 0.38, "invasive": 0.2, "other": 0.07, "negative": 0.1}
"""The fractions of the crops that are centred on each kind of label."""
HARD_NEGATIVE_COUNT = 400
"""One crop of each batch is drawn again from the worst false positives of this many recent batches."""
DEFAULT_LOG_SCALE_RANGE = (-0.22, 0.22)
LOG_SCALE_RANGES = {BENIGN: (-0.34, 0.18), DCIS: (-0.16, 0.34)}
"""Of tile pixels per crop pixel. Enlarged lobules and reduced DCIS stand for active lobules and low-grade DCIS."""
_MIN_TISSUE_DENSITY = 12
# The normalised densities of haematoxylin and eosin, and a third axis at right angles to both.
_STAINS = np.array([[0.717, 0.545, 0.427], [0.097, 0.974, 0.204], [-0.426, -0.147, 0.893]])


class CropLocation(NamedTuple):
    """A tile, and a (y, x) position in its labels."""

    densities: np.ndarray
    labels: np.ndarray
    position: np.ndarray


class CropSampler:
    """Draws batches from the tiles of `samples`. Raises `InputError` if they have no DCIS or no benign epithelium."""

    def __init__(self, samples: Sequence[SlideSample], seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._hard_negatives: deque[CropLocation] = deque(maxlen=HARD_NEGATIVE_COUNT)
        tiles: dict[str, list[CropLocation]] = {group: [] for group in GROUP_FRACTIONS}
        weights: dict[str, list[float]] = {group: [] for group in GROUP_FRACTIONS}
        slide_counts = Counter(sample.entry.patient for sample in samples)
        for sample in samples:
            # Masks come from other studies, whose pixel sizes and diagnoses are less certain.
            slide_weight = (0.25 if sample.entry.mask else 1) / np.sqrt(slide_counts[sample.entry.patient])
            for index in range(len(sample.arrays) // 2):
                densities, labels = sample.arrays[f"densities_{index}"], sample.arrays[f"labels_{index}"]
                for group, mask in _group_cells(densities, labels).items():
                    if mask.sum() > 2:
                        tiles[group].append(CropLocation(densities, labels, 4 * np.argwhere(mask) + 2))
                        weights[group].append(slide_weight * np.sqrt(mask.sum()))
        for group in ("dcis", "benign"):
            if not tiles[group]:
                raise InputError(f"the slides have no {group} epithelium: add {group} outlines, or fields labelled so")
        self._tiles = [tile for group in tiles for tile in tiles[group]]
        self._cumulative_weights = np.cumsum(
            [GROUP_FRACTIONS[group] * weight / sum(weights[group]) for group in tiles for weight in weights[group]]
        )

    def sample_batch(self, crop_px: int = CROP_PX) -> tuple[np.ndarray, np.ndarray, list[CropLocation]]:
        """Return uint8 images [n, crop_px, crop_px, 3], uint16 labels [n, crop_px / 16, crop_px / 16] and locations."""
        rng, crops, crop_count = self._rng, [], BATCH_PIXEL_COUNT // crop_px**2
        quantiles = (np.arange(crop_count) + rng.random(crop_count)) / crop_count * self._cumulative_weights[-1]
        tiles = [self._tiles[index] for index in np.searchsorted(self._cumulative_weights, quantiles)]
        locations = [tile._replace(position=rng.choice(tile.position)) for tile in tiles]
        if len(self._hard_negatives) > HARD_NEGATIVE_COUNT // 4:
            locations[rng.integers(crop_count)] = self._hard_negatives[rng.integers(len(self._hard_negatives))]
        for location in locations:
            image, labels = _warp_crop(location, crop_px, rng)
            if rng.random() < ARTIFACT_FRACTION:
                image, labels = add_artifact(image, labels, rng)
            crops.append((_change_optics(_change_stain(image, rng), rng), labels))
        return np.stack([image for image, _ in crops]), np.stack([labels for _, labels in crops]), locations

    def add_hard_negative(self, location: CropLocation) -> None:
        """Record the location of a batch's worst false positive."""
        self._hard_negatives.append(location)


def _group_cells(densities: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    cells = labels[2::4, 2::4]
    has_tissue = densities[8::16, 8::16, 1][: cells.shape[0], : cells.shape[1]] > _MIN_TISSUE_DENSITY
    return {
        "dcis": cells == DCIS,
        "benign": cells == BENIGN,
        "invasive": cells == INVASIVE,
        "other": (np.bitwise_count(cells) == 1) & (cells & (STROMA | BENIGN | DCIS | INVASIVE) == 0),
        "negative": (cells & DCIS == 0) & has_tissue,
    }


def _warp_crop(location: CropLocation, crop_px: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Cut a crop with a random rotation, reflection and scale. A tile that is too small for it is mirrored."""
    tile_size = np.array(location.densities.shape[1::-1])
    # The network is equivariant to quarter turns, so a small tile loses little by staying nearly upright.
    angle = rng.normal(0, 0.2) if tile_size.min() < 1.2 * crop_px else rng.uniform(0, 2 * np.pi)
    label = location.labels[tuple(location.position)]
    log_scale = rng.uniform(*LOG_SCALE_RANGES.get(int(label), DEFAULT_LOG_SCALE_RANGE))
    scales = np.exp(log_scale + rng.uniform(-0.08, 0.08, 2)) * [1, rng.choice([-1, 1])]
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scales
    margin = np.minimum(0.45 * crop_px, 0.44 * tile_size)
    centre = np.clip(
        4 * location.position[::-1] + rng.uniform(-crop_px / 4, crop_px / 4, 2), margin, tile_size - margin
    )

    def warp_plane(source: np.ndarray, source_px: int, step_px: int, interpolation: int) -> np.ndarray:
        origin = (centre - matrix @ np.full(2, (crop_px - step_px) / 2)) / source_px - 0.5
        transform, size = np.column_stack([matrix * step_px / source_px, origin]), (crop_px // step_px,) * 2
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(source, transform, size, flags=flags, borderMode=cv2.BORDER_REFLECT)

    image = warp_plane(location.densities, 1, 1, cv2.INTER_CUBIC if rng.random() < 0.4 else cv2.INTER_LINEAR)
    return image, warp_plane(location.labels, 4, NETWORK_STRIDE, cv2.INTER_NEAREST)


def _change_stain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the stains by more than laboratories differ, so that the look of a source cannot predict its labels."""
    stains = np.exp(rng.uniform(-0.5, 0.5, (3, 1))) * (_STAINS + rng.normal(0, 0.13, (3, 3)))
    mixing = np.linalg.solve(_STAINS, stains).T
    pixels = _sample_pixels(image, len(image) // 32)
    old_peaks, new_peaks = (_find_peaks(each, 20) for each in (pixels, pixels @ mixing.T))
    if rng.random() < 0.2:  # On a slide with few nuclei, normalisation darkens the stroma.
        old_peaks = np.minimum(2 * old_peaks, TARGET_DENSITY + 8)
    gains = np.clip(old_peaks / np.maximum(new_peaks, 1), 0.4, 2.5)
    gains *= np.exp(rng.uniform(-0.4, 0.3) + rng.normal(0, 0.08, 3))
    image = cv2.transform(image, np.column_stack([mixing * gains[:, None], rng.normal(0, 3, 3)]))
    tone_curve = TARGET_DENSITY * (np.arange(256) / TARGET_DENSITY) ** np.exp(rng.uniform(-0.35, 0.35))
    return cv2.LUT(image, np.clip(tone_curve, 0, 255).astype(np.uint8))


def _sample_pixels(image: np.ndarray, step: int) -> np.ndarray:
    return image[::step, ::step].reshape(-1, 3).astype(np.float32)


def _find_peaks(pixels: np.ndarray, rank: int) -> np.ndarray:
    """Return each channel's `rank`-th highest density, plus an offset that keeps the ratio of two pale peaks near 1."""
    return np.partition(pixels, -rank, axis=0)[-rank] + 8


def _change_optics(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur or sharpen most crops, and add grain to some: the sources differ in sharpness as well as in their labels."""
    choice = rng.random()
    if choice < 0.35:
        blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.9))
        # Blur lowers the peak densities, and the normalisation of a blurred slide restores them.
        old_peaks, new_peaks = (_find_peaks(_sample_pixels(each, 4), 12) for each in (image, blurred))
        image = cv2.transform(blurred, np.diag(old_peaks / new_peaks))
    elif choice < 0.7:
        weight = rng.uniform(0.4, 2.2)
        image = cv2.addWeighted(image, 1 + weight, cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 1.3)), -weight, 0)
    if rng.random() < 0.35:
        grain = rng.integers(64, 193, image.shape[:2], np.uint8)
        weight = rng.uniform(0.1, 0.4)
        image = cv2.addWeighted(
            image, 1 - weight, cv2.multiply(image, cv2.merge([grain] * 3), scale=1 / 128), weight, 0
        )
    return image
