"""Rotation-invariant moments."""

import cv2
import mahotas.features
import numpy as np
from skimage.filters import threshold_otsu

from gpudcis.mammography.descriptors.preprocessing import Measures, normalize_range, resize_patch

ZERNIKE_SIDE = 48  # sufficient for polynomials of degree 10
_HU_DEGREES = np.array([1, 2, 2, 2, 4, 3, 4])


def compute_hu_moments(patch: np.ndarray, silhouette: bool) -> Measures:
    """Return the Hu moments of `patch`, or of its Otsu mask if `silhouette`, each as the root of its degree.

    The raw moments span so many orders of magnitude that outliers would dominate min-max scaling.
    """
    gray = normalize_range(patch)
    hu = cv2.HuMoments(cv2.moments((gray > threshold_otsu(gray)).astype(float) if silhouette else gray)).ravel()
    hu[6] = abs(hu[6])  # its sign only distinguishes mirror images, such as left and right breasts
    return {f"h{i}": root for i, root in enumerate(np.sign(hu) * abs(hu) ** (1 / _HU_DEGREES), 1)}


def compute_zernike_moments(patch: np.ndarray, degree: int) -> Measures:
    """Return the Zernike magnitudes up to `degree` over the inscribed disk, without the constant first one."""
    gray = resize_patch(normalize_range(patch), ZERNIKE_SIDE, ZERNIKE_SIDE)
    center = (ZERNIKE_SIDE - 1) / 2
    magnitudes = mahotas.features.zernike_moments(gray, ZERNIKE_SIDE / 2, degree, cm=(center, center))
    names = [f"n{n}_m{m}" for n in range(degree + 1) for m in range(n % 2, n + 1, 2)]
    return dict(zip(names[1:], magnitudes[1:], strict=True))
