"""Decoding of baseline JPEG tiles on a GPU, bit-identical to libjpeg-turbo, which is the CPU implementation.

NVIDIA's decoders round differently and cannot downsample in the cosine transform, so with them the two devices would
analyse different pixels. They also do not report which tile is corrupt.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import configure_item_warps, configure_pixel_threads
from gpudcis.utils.geometry import Box

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTISATION, _RESTART = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_CODE_BITS = 16
_LUMA_SAMPLINGS = (0x11, 0x21, 0x22)
# The weights, times 2**13, of the eight coefficients in the first half of the outputs of libjpeg's integer inverse
# transforms of each size. The second half mirrors the first, with the odd coefficients negated.
_HALF_TRANSFORMS = {
    8: [
        [8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260],
        [8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436],
        [8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633],
        [8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363],
    ],
    4: [[16384, 20995, 15137, 7373, 0, -4926, -6270, -4176], [16384, 8697, -15137, -17799, 0, 11893, 6270, -1730]],
    2: [[32768, 29692, 0, -10426, 0, 6967, 0, -5906]],
    1: [[65536, 0, 0, 0, 0, 0, 0, 0]],
}
_ZIGZAG = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))


class JpegHeader(NamedTuple):
    """What the tiles of a level share. The tuples have one item per component."""

    prefix: bytes
    """The bytes of a tile before its entropy-coded data."""
    shape: tuple[int, int]
    luma_blocks: tuple[int, int]
    """The luma blocks down and across a coding unit, which has one block of each other component."""
    quantisation: tuple[bytes, ...]
    huffman: tuple[tuple[bytes, bytes], ...]
    """The DC and the AC table, as stored."""
    restart_interval: int


class EncodedTiles(NamedTuple):
    """A grid of tiles on the host."""

    data: np.ndarray
    """uint8, under 2 GiB."""
    spans: np.ndarray
    """int32 [rows, columns, 2]: the offset and the length of each tile in `data`."""


def parse_header(tile: bytes, shared_tables: bytes | None) -> JpegHeader | None:
    """Return the header of `tile`, or None unless it is 8-bit sequential colour JPEG in 4:4:4, 4:2:2 or 4:2:0."""
    segments: dict[int, bytes] = {}
    quantisation: dict[int, bytes] = {}
    huffman: dict[int, bytes] = {}
    try:
        for stream in filter(None, (shared_tables, tile)):
            offset = 2
            while offset + 4 <= len(stream) and _SCAN not in segments:
                marker, length = struct.unpack_from(">xBH", stream, offset)
                content = segments[marker] = stream[offset + 4 : offset + 2 + length]
                offset += 2 + length
                while content and marker in (_QUANTISATION, _HUFFMAN):
                    end = 65 if marker == _QUANTISATION else 17 + sum(content[1:17])
                    (quantisation if marker == _QUANTISATION else huffman)[content[0]] = content[1:end]
                    content = content[end:]
        frame, scan = segments.get(_BASELINE) or segments[_EXTENDED], segments[_SCAN]
        precision, height, width = struct.unpack_from(">BHH", frame)
        down, across = frame[7] & 15, frame[7] >> 4
        is_supported = precision == 8 and frame[7] in _LUMA_SAMPLINGS and frame[10::3] == b"\x11\x11"
        if not is_supported or scan[1:7:2] != frame[6::3] or height % (8 * down) or width % (8 * across):
            return None
        return JpegHeader(
            prefix=tile[:offset],
            shape=(height, width),
            luma_blocks=(down, across),
            quantisation=tuple(quantisation[index] for index in frame[8::3]),
            huffman=tuple((huffman[index >> 4], huffman[16 + (index & 15)]) for index in scan[2:8:2]),
            restart_interval=int.from_bytes(segments.get(_RESTART, b"")),
        )
    except (LookupError, struct.error):
        return None


def decode_tiles(
    device: Device, header: JpegHeader, tiles: EncodedTiles, box: Box, downsample: int, is_ycbcr: bool
) -> tuple[Array, np.ndarray]:
    """Return `box` of the grid of `tiles`, reduced by `downsample` (1, 2, 4 or 8), as uint8 RGB on the CUDA `device`.

    Also return a host mask [rows, columns] of the valid tiles. The pixels of a tile that is empty, is corrupt or does
    not start with `header.prefix` are unspecified.
    """
    xp, grid_shape = device.xp, tiles.spans.shape[:2]
    tile_count, tile_shape = grid_shape[0] * grid_shape[1], [side // downsample for side in header.shape]
    # Where it can, libjpeg restores the chroma resolution by a larger transform instead of by interpolation.
    chroma_factor = 2 if header.luma_blocks == (2, 2) and downsample > 1 else 1
    prefix, huffman, components = _upload_tables(device, header, downsample, chroma_factor)
    planes, is_valid = xp.empty((tile_count, 3, *tile_shape), np.uint8), xp.empty(grid_shape, np.uint8)
    inputs = device.to_device(tiles.data), device.to_device(tiles.spans), tile_count
    tables = prefix, len(prefix), huffman, components, header.restart_interval
    device.launch(
        "jpeg.decode_tiles", *configure_item_warps(tile_count), *inputs, *tables, *tile_shape, planes, is_valid
    )
    rgb = xp.empty((*box.shape, 3), np.uint8)
    colour = *(blocks // chroma_factor for blocks in header.luma_blocks), downsample < 8, is_ycbcr
    geometry = *tile_shape, grid_shape[1], *colour, box.top, box.left, *box.shape
    device.launch("jpeg.assemble_rgb", *configure_pixel_threads(*box.shape), planes, *geometry, rgb)
    return rgb, device.to_host(is_valid).view(bool)


@lru_cache(32)
def _upload_tables(device: Device, header: JpegHeader, downsample: int, chroma_factor: int) -> tuple[Array, ...]:
    """Return the prefix, int16 [3, 2, 2**16] Huffman lookup tables, and an int32 row of each component's constants."""
    components = []
    for channel, quantisation in enumerate(header.quantisation):
        size = 8 // downsample * (chroma_factor if channel else 1)
        half = np.array(_HALF_TRANSFORMS[size])
        transform = np.resize(np.vstack([half, half[::-1] * np.tile([1, -1], 4)]), 64)
        blocks = (1, 1) if channel else header.luma_blocks[::-1]
        components.append([*blocks, size, 4 - size.bit_length(), *transform, *quantisation, *_ZIGZAG])
    huffman = np.array([[_expand_huffman_table(table) for table in pair] for pair in header.huffman])
    uploaded = tuple(
        map(device.to_device, (np.frombuffer(header.prefix, np.uint8), huffman, np.array(components, np.int32)))
    )
    device.synchronise()  # Other streams will read them.
    return uploaded


def _expand_huffman_table(table: bytes) -> np.ndarray:
    """Return `length << 8 | symbol` of the code that each 16-bit value starts with, or 0 if it starts with none."""
    counts, symbols = np.split(np.frombuffer(table, np.uint8), [_CODE_BITS])
    lengths = np.repeat(np.arange(1, _CODE_BITS + 1), counts)
    entries = np.repeat((lengths << 8 | symbols).astype(np.int16), 1 << _CODE_BITS - lengths)[: 1 << _CODE_BITS]
    return np.pad(entries, (0, (1 << _CODE_BITS) - len(entries)))
