"""Texture features of each superpixel in a region's epithelium."""

from gpudcis.kernels.colour import DENSITY
from gpudcis.kernels.cooccurrence import compute_cooccurrence
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.filter_bank import GABOR_SCALE_COUNT, LOG_SCALE_COUNT, ORIENTATION_COUNT, apply_filter_bank
from gpudcis.kernels.haralick import HARALICK_NAMES, compute_haralick_features
from gpudcis.kernels.lbp import LBP_CODE_COUNT, compute_lbp
from gpudcis.kernels.slic import Superpixels
from gpudcis.kernels.statistics import MEAN_INDEX, compute_histograms, compute_statistics

COOCCURRENCE_BITS = 4
COOCCURRENCE_OFFSETS = ((0, 3), (3, 0), (2, 2), (2, -2))
LBP_RADII = (1, 2)
_SUMMARY_NAMES = ("mean", "std", "q1", "median", "q3", "iqr")

TEXTURE_NAMES = (
    *(f"grey.{name}" for name in _SUMMARY_NAMES),
    *(f"haralick.{name}" for name in HARALICK_NAMES),
    *(f"lbp.radius{radius}_code{code}" for radius in LBP_RADII for code in range(LBP_CODE_COUNT)),
    *(f"log.scale{scale}_{name}" for scale in range(LOG_SCALE_COUNT) for name in _SUMMARY_NAMES),
    *(
        f"gabor.scale{scale}_turn{turn}_{name}"
        for scale in range(GABOR_SCALE_COUNT)
        for turn in range(ORIENTATION_COUNT)
        for name in _SUMMARY_NAMES
    ),
)


def compute_texture_features(device: Device, hsd: Array, superpixels: Superpixels, selected_labels: Array) -> Array:
    """Return the float32 `TEXTURE_NAMES`, one row per item of `selected_labels`. Grey is the normalised density."""
    xp, grey = device.xp, hsd[DENSITY]

    def summarise_planes(planes: Array) -> Array:
        statistics = compute_statistics(device, superpixels, selected_labels, planes)
        return xp.concatenate([statistics[:, :, MEAN_INDEX:], statistics[:, :, -1:] - statistics[:, :, -3:-2]], axis=2)

    levels = grey >> (8 - COOCCURRENCE_BITS)
    pairs = compute_cooccurrence(
        device, levels, superpixels.labels, len(superpixels.sizes), 1 << COOCCURRENCE_BITS, COOCCURRENCE_OFFSETS
    )
    gabor, log = apply_filter_bank(device, grey, superpixels.labels)
    gabor_statistics = summarise_planes(gabor.reshape(-1, *gabor.shape[2:])).reshape(
        len(selected_labels), GABOR_SCALE_COUNT, ORIENTATION_COUNT, -1
    )
    parts = [
        summarise_planes(grey[None]),
        compute_haralick_features(device, pairs, selected_labels),
        *(
            compute_histograms(
                device, superpixels, selected_labels, compute_lbp(device, grey[None], radius), LBP_CODE_COUNT
            )
            for radius in LBP_RADII
        ),
        summarise_planes(log),
        _align_orientations(device, gabor_statistics),
    ]
    return xp.concatenate([part.reshape(len(selected_labels), -1) for part in parts], axis=1)


def _align_orientations(device: Device, gabor_statistics: Array) -> Array:
    """Rotate each scale's orientations to start at the strongest, for rotation invariance."""
    xp = device.xp
    orientations = (
        gabor_statistics[..., 0].argmax(axis=2)[..., None] + xp.arange(ORIENTATION_COUNT)
    ) % ORIENTATION_COUNT
    return xp.take_along_axis(gabor_statistics, orientations[..., None], axis=2)
