"""Boxes on a pixel grid, and the division of an image into blocks with halos."""

import itertools
from typing import Any, NamedTuple

import numpy as np


class Box(NamedTuple):
    """A rectangle of pixels; `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width."""
        return self.bottom - self.top, self.right - self.left

    def clip(self, bounds: "Box") -> "Box":
        """Return the intersection with `bounds`, which has zero area if they are disjoint."""
        top, left = max(self.top, bounds.top), max(self.left, bounds.left)
        return Box(top, left, max(top, min(self.bottom, bounds.bottom)), max(left, min(self.right, bounds.right)))

    def get_slices_within(self, outer: "Box") -> tuple[slice, slice]:
        """Return the row and column slices of this box in an array that covers `outer`."""
        return np.s_[self.top - outer.top : self.bottom - outer.top, self.left - outer.left : self.right - outer.left]


def ceil_divide(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor` rounded up, in exact integer arithmetic."""
    return -(-dividend // divisor)


def split_into_blocks(shape: tuple[int, ...], max_side: int, alignment: int) -> list[Box]:
    """Tile `shape` with similar blocks that start on multiples of `alignment`.

    A side exceeds `max_side` only by rounding up to `alignment`.
    """

    def split_axis(length: int) -> list[tuple[int, int]]:
        size = ceil_divide(length, ceil_divide(length, max_side) * alignment) * alignment
        return [(start, min(start + size, length)) for start in range(0, length, size)]

    return [
        Box(top, left, bottom, right) for (top, bottom), (left, right) in itertools.product(*map(split_axis, shape))
    ]


def crop_to_mask(block: Box, mask: np.ndarray, alignment: int) -> Box | None:
    """Return the bounding box of `mask`, an array over `block`, aligned to `alignment`; None if it is empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return None
    top, left = (int(indices[0]) // alignment * alignment for indices in (rows, columns))
    bottom, right = ((int(indices[-1]) // alignment + 1) * alignment for indices in (rows, columns))
    return Box(block.top + top, block.left + left, block.top + bottom, block.left + right).clip(block)


def get_tile_range(box: Box, tile_shape: tuple[int, int]) -> tuple[range, range]:
    """Return the rows and the columns of the tiles of `tile_shape` that `box` overlaps."""
    height, width = tile_shape
    rows = range(box.top // height, ceil_divide(box.bottom, height))
    return rows, range(box.left // width, ceil_divide(box.right, width))


def add_halo(block: Box, halo: int, shape: tuple[int, ...]) -> Box:
    """Return `block` expanded by `halo` pixels on each side, and clipped to an image of `shape`."""
    expanded = Box(block.top - halo, block.left - halo, block.bottom + halo, block.right + halo)
    return expanded.clip(Box(0, 0, *shape))


def get_cell_box(box: Box, cell_size: int) -> Box:
    """Return the cells that `box` overlaps, on a grid whose cells are `cell_size` pixels wide."""
    return Box(*(edge // cell_size for edge in box[:2]), *(ceil_divide(edge, cell_size) for edge in box[2:]))


def get_slices(box: Box) -> tuple[slice, slice]:
    """Return the row and column slices of `box`."""
    return slice(box.top, box.bottom), slice(box.left, box.right)


def upsample_nearest(image: Any, factor: int) -> Any:
    """Repeat each pixel of a NumPy or CuPy `image` `factor` times along its first two axes."""
    return image if factor == 1 else image.repeat(factor, axis=1).repeat(factor, axis=0)
