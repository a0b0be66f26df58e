"""The downsample of a pyramid level, from its shape and its stated pixel size. All pairs are (y, x)."""

import math

from gpudcis.utils.geometry import ceil_divide

MIN_LEVEL_RATIO = 1.2
"""An image whose pixels are less than this many times those of level 0 is another scan, not a level."""
_MAX_SPACING_ERROR = 0.005

type Shape = tuple[int, int]


def is_downsampled_shape(base_shape: Shape, shape: Shape) -> bool:
    """Return whether `shape` is `base_shape` reduced by one factor along both axes, within rounding."""
    ratio = max(base_shape) / max(shape)
    return ratio > MIN_LEVEL_RATIO and abs(min(base_shape) / ratio - shape[base_shape.index(min(base_shape))]) <= 2


def compute_shape_ratio(base_shape: Shape, shape: Shape) -> tuple[float, float]:
    """Return the downsample of an unpadded level of `shape`, relative to level 0 of `base_shape`.

    Scanners divide by an integer and round the size, which makes 4 appear as 4.0003; the integer is returned.
    """
    ratio = max(base_shape) / max(shape)
    for factor in (2 ** round(math.log2(ratio)), round(ratio)):
        if factor >= 1 and all(abs(base / factor - side) <= 1 for base, side in zip(base_shape, shape, strict=True)):
            return float(factor), float(factor)
    return base_shape[0] / shape[0], base_shape[1] / shape[1]


def is_whole_tiles(shape: Shape, tile_shape: Shape) -> bool:
    """Return whether `shape` is a multiple of `tile_shape`, so that the level may include padding."""
    return shape[0] % tile_shape[0] == 0 and shape[1] % tile_shape[1] == 0


def infer_level_scale(
    base_shape: Shape, shape: Shape, tile_shape: Shape, stated_ratio: float | None = None
) -> tuple[float, float] | None:
    """Return the downsample of an image of `shape`; None if it is no level of `base_shape`, or is ambiguous.

    Some writers pad each level to a multiple of `tile_shape`, so that its shape does not give its scale.
    `stated_ratio`, its stated pixel size over that of level 0, then decides; or else the one power of two that fits.
    """
    shape_ratio = compute_shape_ratio(base_shape, shape) if is_downsampled_shape(base_shape, shape) else None
    may_be_padded = is_whole_tiles(shape, tile_shape)
    if shape_ratio and not may_be_padded:
        return shape_ratio
    axes = list(zip(base_shape, shape, tile_shape, strict=True))
    if stated_ratio and MIN_LEVEL_RATIO < stated_ratio < min(base_shape):
        is_integer = abs(stated_ratio / round(stated_ratio) - 1) < _MAX_SPACING_ERROR
        ratio = float(round(stated_ratio)) if is_integer else stated_ratio
        if all((base - tile) / ratio - 1 <= side <= base / ratio + tile for base, side, tile in axes):
            return ratio, ratio
    powers_of_two = (2**exponent for exponent in range(1, max(base_shape).bit_length()))
    factors = [float(factor) for factor in powers_of_two if all(_is_padded_side(*axis, factor) for axis in axes)]
    if not factors:
        return shape_ratio
    is_other_integer = shape_ratio is not None and shape_ratio[0].is_integer() and shape_ratio[0] != factors[0]
    return None if len(factors) > 1 or is_other_integer else (factors[0], factors[0])


def _is_padded_side(base_side: int, side: int, tile_side: int, factor: int) -> bool:
    """Return whether `side` is `base_side / factor`, rounded either way and then padded to whole tiles."""
    reduced_sides = base_side // factor, ceil_divide(base_side, factor)
    return any(side == ceil_divide(reduced, tile_side) * tile_side for reduced in reduced_sides)
