"""Conversion of decoded samples to 8-bit RGB, where the file's metadata may be absent or wrong."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import cv2
import numpy as np

from gpudcis.slides.base import WHITE, CorruptTileError
from gpudcis.utils.geometry import Box

_DEPTH_SAMPLE_COUNT = 8
_MAX_DEPTH_PROBES = 2000
_MIN_PEAK = 64
"""A tile whose samples are all lower is black fill, which says nothing of the bit depth."""


def convert_ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Convert full-range uint8 YCbCr of shape (height, width, 3) to RGB."""
    rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
    cv2.mixChannels([pixels], [rgb], [0, 0, 1, 2, 2, 1])
    return cv2.cvtColor(rgb, cv2.COLOR_YCrCb2RGB, dst=rgb)


def convert_to_uint8(pixels: np.ndarray, bits: int) -> np.ndarray:
    """Return the 8 most significant bits of samples that have `bits` significant bits."""
    return pixels if pixels.dtype == np.uint8 else np.minimum(pixels >> max(bits - 8, 0), WHITE).astype(np.uint8)


def composite_on_white(rgba: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """Return uint8 `rgba` on a white background. The alpha channel is kept unless every pixel is opaque."""
    rgb, alpha = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgba, 3)
    if alpha.min() == WHITE:
        return rgb
    coverage = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    covered = rgb if premultiplied else cv2.multiply(rgb, coverage, scale=1 / WHITE)
    return cv2.merge([cv2.add(covered, WHITE - coverage), alpha])


def create_transparent_tile(shape: tuple[int, int]) -> np.ndarray:
    """Return a white, transparent uint8 RGBA tile of `shape`."""
    return np.full((*shape, 1), 0x00FFFFFF, "<u4").view(np.uint8)


def paste_opaque(tile: np.ndarray, tile_box: Box, rgb: np.ndarray, y: int, x: int) -> None:
    """Copy into the RGBA `tile`, which covers `tile_box`, its part of `rgb`, whose top left is at (`y`, `x`)."""
    source_box = Box(y, x, y + rgb.shape[0], x + rgb.shape[1])
    if all((overlap := source_box.clip(tile_box)).shape):
        pixels = cv2.cvtColor(rgb[overlap.get_slices_within(source_box)], cv2.COLOR_RGB2RGBA)
        tile[overlap.get_slices_within(tile_box)] = pixels


def sample_tiles(read_samples: Callable[[int, int], np.ndarray | None], is_present: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `read_samples(row, column)` for the decodable tiles that `is_present` marks, in a fixed random order."""
    for index in np.random.default_rng(0).permutation(np.flatnonzero(is_present))[:_MAX_DEPTH_PROBES]:
        with suppress(CorruptTileError):
            if (samples := read_samples(*divmod(int(index), is_present.shape[1]))) is not None:
                yield samples


def estimate_significant_bits(tiles: Iterable[np.ndarray], declared_bits: int) -> int:
    """Return how many low bits the uint16 `tiles` use, from 8 to 16. `tiles` is consumed only as far as needed.

    Glass is near full scale, so the brightest samples give the depth. `declared_bits` holds where they agree with it:
    writers also declare 16 for any depth, or declare 12 and store those bits at the top.
    """
    colors = (tile[..., :3] for tile in tiles)
    # 65535 is fill or saturation at any depth, and the percentile skips hot pixels.
    peaks = (int(np.percentile(np.where(color == 0xFFFF, 0, color), 99.9)) for color in colors)
    bits = max(islice((peak for peak in peaks if peak >= _MIN_PEAK), _DEPTH_SAMPLE_COUNT), default=0).bit_length()
    if not bits or (bits + 1 == declared_bits < 16 and bits > 8):
        return declared_bits
    return max(bits, 8)


def infer_is_ycbcr(tiles: Iterable[np.ndarray], default: bool) -> bool:
    """Return whether the undecoded components in `tiles` are YCbCr and not RGB; `default` if the pixels do not tell.

    In a brightfield image the second component is either green, which varies at least as much as red, or blue
    chroma, which stays near 128. RGB that is taken for YCbCr also falls far outside the RGB gamut.
    """
    parts = [tile[::2, ::2].reshape(-1, 3) for tile in tiles if tile.dtype == np.uint8 and tile.shape[2:] == (3,)]
    pixels = np.concatenate([np.empty((0, 3), np.uint8), *parts]).T.astype(np.float32, order="C")
    pixels = pixels[:, (pixels.max(axis=0) > 8) & (pixels.min(axis=0) < 250)]  # Padding may be 0 or 255 in any space.
    if not pixels.size:
        return default
    luma, blue_chroma, red_chroma = pixels[0], pixels[1] - 128, pixels[2] - 128
    red_and_blue = np.stack([luma + 1.402 * red_chroma, luma + 1.772 * blue_chroma])
    out_of_gamut = np.mean((np.abs(red_and_blue - 127.5) > 140).any(axis=0))
    spread = pixels.std(axis=1)
    slope = np.mean((luma - luma.mean()) * blue_chroma) / max(spread[0] ** 2, 1)
    if out_of_gamut > 0.3 or (spread[0] > 5 and slope > 0.7):
        return False
    is_neutral = max(abs(blue_chroma.mean()), abs(red_chroma.mean())) < 12
    has_flat_chroma = spread[0] > 5 and spread[1] < 0.6 * spread[0] and abs(blue_chroma.mean()) < 35
    return bool(out_of_gamut < 0.1 and slope < 0.2 and (is_neutral or has_flat_chroma)) or default
