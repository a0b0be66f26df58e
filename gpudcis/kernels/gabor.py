"""Convolution kernels of the texture filters."""

import math

import numpy as np


def build_gabor_kernel(wavelength_px: float, angle: float, sigma_px: float) -> np.ndarray:
    """Return a zero-mean complex Gabor kernel along `angle` (radians from x towards y), with a unit-sum envelope."""
    y, x, envelope = _build_gaussian(sigma_px, math.ceil(2.5 * sigma_px))
    wave = np.exp(2j * np.pi * (x * math.cos(angle) + y * math.sin(angle)) / wavelength_px)
    return envelope * (wave - (envelope * wave).sum())


def build_log_kernel(sigma_px: float, radius: int) -> np.ndarray:
    """Return a zero-mean, scale-normalised Laplacian of Gaussian of `radius` pixels, positive on a bright spot."""
    y, x, envelope = _build_gaussian(sigma_px, radius)
    squared_radius = (x * x + y * y) / sigma_px**2
    return envelope * ((envelope * squared_radius).sum() - squared_radius)


def _build_gaussian(sigma: float, radius: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    gaussian = np.exp(-(x * x + y * y) / (2 * sigma**2))
    return y, x, gaussian / gaussian.sum()
