"""The descriptors' parameter variants. A table column is named `descriptor.variant.measure`."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from gpudcis.mammography.descriptors.gradients import compute_hgd, compute_hog
from gpudcis.mammography.descriptors.intensity import compute_histogram_measures, compute_intensity_statistics
from gpudcis.mammography.descriptors.moments import compute_hu_moments, compute_zernike_moments
from gpudcis.mammography.descriptors.multiscale import (
    compute_curvelet_measures,
    compute_gabor_measures,
    compute_wavelet_measures,
)
from gpudcis.mammography.descriptors.preprocessing import Measures
from gpudcis.mammography.descriptors.texture import (
    compute_gray_differences,
    compute_haralick_features,
    compute_run_lengths,
)

CENTERED_HGD = "hgd_centred"

VARIANTS: dict[str, Callable[[np.ndarray], Measures]] = {
    "intensity.whole": partial(compute_intensity_statistics, margin=0),
    "intensity.middle": partial(compute_intensity_statistics, margin=0.25),
    **{f"histogram.bins{bins}": partial(compute_histogram_measures, bins=bins) for bins in (16, 64)},
    "hu.grey": partial(compute_hu_moments, silhouette=False),
    "hu.silhouette": partial(compute_hu_moments, silhouette=True),
    **{f"zernike.degree{degree}": partial(compute_zernike_moments, degree=degree) for degree in (6, 10)},
    **{f"haralick.distance{px}": partial(compute_haralick_features, distance=px) for px in (1, 4)},
    **{f"glrl.levels{levels}": partial(compute_run_lengths, levels=levels) for levels in (8, 32)},
    **{f"gldm.distance{px}": partial(compute_gray_differences, distance=px) for px in (1, 4)},
    "gabor.fine": partial(compute_gabor_measures, wavelengths=(3, 6, 12)),
    "gabor.coarse": partial(compute_gabor_measures, wavelengths=(6, 12, 24)),
    **{f"wavelets.{wavelet}": partial(compute_wavelet_measures, wavelet=wavelet) for wavelet in ("haar", "db4")},
    **{f"curvelets.scales{scales}": partial(compute_curvelet_measures, scales=scales) for scales in (3, 4)},
    **{f"hog.blocks{n}_bins{bins}": partial(compute_hog, blocks=n, bins=bins) for n in (3, 5) for bins in (8, 16)},
    **{
        f"{name}.rings{rings}_bins{bins}": partial(
            compute_hgd, rings=rings, bins=bins, center_on_lesion=name == CENTERED_HGD
        )
        for name in ("hgd", CENTERED_HGD)
        for rings in (4, 8)
        for bins in (8, 16)
    },
}


def get_variant(column: str) -> str | None:
    """Return the key of `VARIANTS` that produces `column`, or None if it is not a descriptor column."""
    variant = column.rpartition(".")[0]
    return variant if variant in VARIANTS else None


def compute_descriptors(patch: np.ndarray, variants: Iterable[str]) -> Measures:
    # Rounded here, so that a mass scores the same from its image as from a saved table.
    """Return the measures of `patch` for each of `variants`, by column name."""
    return {
        f"{variant}.{name}": float(f"{number:.6g}")
        for variant in variants
        for name, number in VARIANTS[variant](patch).items()
    }
