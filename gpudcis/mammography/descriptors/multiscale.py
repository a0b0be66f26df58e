"""Filter banks. Each band gives the mean and the standard deviation of its magnitude."""

from functools import cache

import numpy as np
import pywt
from curvelets.numpy import UDCT
from scipy import fft

from gpudcis.kernels.gabor import build_gabor_kernel
from gpudcis.mammography.descriptors.preprocessing import Measures, resize_patch

SIDE = 128
GABOR_ANGLES = (0, 45, 90, 135)
GABOR_BORDER = 32  # covers the widest filter's radius
WAVELET_LEVELS = 4


def compute_gabor_measures(patch: np.ndarray, wavelengths: tuple[int, ...]) -> Measures:
    """Return band statistics for each of `wavelengths` (pixels, after resizing to `SIDE`) and `GABOR_ANGLES`."""
    gray = resize_patch(patch - patch.mean(), SIDE, SIDE).astype(np.float32)
    spectrum = fft.fft2(np.pad(gray, GABOR_BORDER, "symmetric"))
    inner = slice(GABOR_BORDER, -GABOR_BORDER)
    return _summarize_bands(
        {
            f"wavelength{wavelength}_angle{angle}": fft.ifft2(spectrum * _get_gabor_spectrum(wavelength, angle))[
                inner, inner
            ]
            for wavelength in wavelengths
            for angle in GABOR_ANGLES
        }
    )


def compute_wavelet_measures(patch: np.ndarray, wavelet: str) -> Measures:
    """Return band statistics of a `WAVELET_LEVELS`-level decomposition with the PyWavelets `wavelet`."""
    bands = {}
    for level in range(1, WAVELET_LEVELS + 1):
        patch, details = pywt.dwt2(patch, wavelet)
        for name, detail in zip(("horizontal", "vertical", "diagonal"), details, strict=True):
            bands[f"level{level}_{name}"] = detail
    return _summarize_bands(bands | {"approximation": patch})


def compute_curvelet_measures(patch: np.ndarray, scales: int) -> Measures:
    """Return the statistics of each wedge of a uniform discrete curvelet transform with `scales` scales."""
    coefficients: list = _get_curvelet_transform(scales).forward(resize_patch(patch, SIDE, SIDE))
    return _summarize_bands(
        {
            f"scale{scale}_wedge{index}": wedge
            for scale, cones in enumerate(coefficients)
            for index, wedge in enumerate(wedge for cone in cones for wedge in cone)
        }
    )


@cache
def _get_gabor_spectrum(wavelength: int, angle: int) -> np.ndarray:
    """Return the FFT of the kernel, shifted so that its centre is at the origin."""
    kernel = build_gabor_kernel(wavelength, np.radians(angle), wavelength / 2)
    padded = np.pad(kernel, (0, SIDE + 2 * GABOR_BORDER - len(kernel)))
    return fft.fft2(np.roll(padded, -(len(kernel) // 2), axis=(0, 1))).astype(np.complex64)


@cache
def _get_curvelet_transform(scales: int) -> UDCT:
    return UDCT((SIDE, SIDE), num_scales=scales)


def _summarize_bands(bands: dict[str, np.ndarray]) -> Measures:
    measures = {}
    for name, band in bands.items():
        magnitude = abs(band)
        measures[f"{name}_mean"], measures[f"{name}_std"] = magnitude.mean(), magnitude.std()
    return measures
