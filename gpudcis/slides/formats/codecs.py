"""JPEG and JPEG 2000 tiles, as TIFF and DICOM store them.

A level's colour space is decided once, from its container's tag and the codestreams of its largest tiles. Where the two
disagree, or the codestream does not say, the decoded components decide.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import cv2
import numpy as np
import simplejpeg

from gpudcis.slides.base import CorruptTileError
from gpudcis.slides.formats.samples import convert_to_uint8, convert_ycbcr_to_rgb, infer_is_ycbcr
from gpudcis.utils.geometry import ceil_divide

JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"
_SAMPLE_TILE_COUNT = 3

_SOI, _EOI = b"\xff\xd8", b"\xff\xd9"
_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""Without its last byte, the colour transform: 0 for RGB and 1 for YCbCr."""
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_LOST_SECTOR = bytes(512)
_JP2_SYCC_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"


def list_largest_tiles(tile_sizes: np.ndarray) -> list[tuple[int, int]]:
    """Return the row and column of the few tiles with the largest `tile_sizes`, the likeliest to hold tissue."""
    indices = np.argsort(-tile_sizes, axis=None, kind="stable")[:_SAMPLE_TILE_COUNT]
    return [divmod(int(index), tile_sizes.shape[1]) for index in indices if tile_sizes.flat[index]]


def list_downsample_factors(tile_shape: tuple[int, int], max_factor: int) -> tuple[int, ...]:
    """Return the powers of two up to `max_factor` that divide both sides of `tile_shape`."""
    factors = (1 << exponent for exponent in range(max_factor.bit_length()))
    return tuple(factor for factor in factors if tile_shape[0] % factor == 0 and tile_shape[1] % factor == 0)


class JpegDecoder:
    """Decodes the 8-bit JPEG tiles of one level strictly, so that damage raises `CorruptTileError`.

    `sample_streams` are some of its tiles, `tagged_ycbcr` is the container's claim, and `tables` its shared tables.
    """

    max_downsample = 8

    def __init__(self, sample_streams: Sequence[bytes], tagged_ycbcr: bool, tables: bytes | None = None) -> None:
        self._sample_streams = sample_streams
        self._tables = b"".join(segment for segment in _iterate_segments(tables or b"") if not _is_color_hint(segment))
        segments = list(_iterate_segments(sample_streams[0])) if sample_streams else []
        stream_ycbcr = _read_is_ycbcr(segments)
        self._is_ycbcr = tagged_ycbcr
        self._wrong_hints: list[bytes] = []
        if _is_subsampled(segments):
            self._is_ycbcr = True
        elif stream_ycbcr != tagged_ycbcr:
            self._is_ycbcr, self._wrong_hints = False, list(filter(_is_color_hint, segments))
            components = _decode_valid(lambda stream: self._decode_stream(stream, 2), sample_streams)
            self._is_ycbcr = infer_is_ycbcr(components, tagged_ycbcr if stream_ycbcr is None else stream_ycbcr)
        # libjpeg prefers a tile's own JFIF or Adobe segment to the one that is prepended, so a wrong one is removed.
        self._wrong_hints = [] if stream_ycbcr == self._is_ycbcr else list(filter(_is_color_hint, segments))

    def decode(self, data: bytes, downsample: int, bits: int = 8) -> np.ndarray:
        """Return uint8 RGB, reduced by `downsample` inside the inverse cosine transform. `bits` is always 8."""
        try:
            return self._decode_stream(data, downsample)
        except CorruptTileError as error:
            if (unpadded := self._strip_padding(data, error)) is None:
                raise
        return self._decode_stream(unpadded, downsample)

    def _decode_stream(self, data: bytes, downsample: int) -> np.ndarray:
        for segment in self._wrong_hints:
            data = data.replace(segment, b"", 1)
        try:
            stream = self._build_stream(data, self._is_ycbcr)
            height, width, _, subsampling = simplejpeg.decode_jpeg_header(stream)
            if subsampling != "444" and not self._is_ycbcr:
                stream = self._build_stream(data, is_ycbcr=True)
            min_height, min_width = ceil_divide(height, downsample), ceil_divide(width, downsample)
            return simplejpeg.decode_jpeg(stream, min_height=min_height, min_width=min_width)
        except (ValueError, KeyError) as error:
            raise CorruptTileError(str(error)) from error

    def _build_stream(self, data: bytes, is_ycbcr: bool) -> bytes:
        """The end marker is appended because some writers omit it; a second one is ignored."""
        return b"".join((_SOI, _ADOBE_SEGMENT, bytes([is_ycbcr]), self._tables, memoryview(data)[2:], _EOI))

    def _strip_padding(self, data: bytes, error: CorruptTileError) -> bytes | None:
        """Return `data` without the bytes between its last block and its end marker; None if they indicate damage.

        A damaged stream can also end early. Padding is a run of one value that was not decoded as pixels, or is present
        in every tile.
        """
        if not (match := _EXTRANEOUS_BYTES.search(str(error))):
            return None
        end = data.rfind(_EOI) if _EOI in data else len(data)
        start = end - int(match[1])
        run_start = len(data[:end].rstrip(data[end - 1 : end]))
        is_padding = start - 256 < run_start <= start or (run_start > start and self._has_padded_tiles)
        return data[:start] + _EOI if is_padding else None

    @cached_property
    def _has_padded_tiles(self) -> bool:
        def is_padded(stream: bytes) -> bool:
            try:
                self._decode_stream(stream, self.max_downsample)
            except CorruptTileError as error:
                return bool(_EXTRANEOUS_BYTES.search(str(error)))
            return False

        return len(self._sample_streams) > 1 and all(map(is_padded, self._sample_streams))


class Jpeg2000Decoder:
    """Decodes the JPEG 2000 tiles of one level.

    `sample_streams` are some of its tiles, and `tagged_ycbcr` is the container's claim, which writers often get wrong.
    """

    max_downsample = 16

    def __init__(self, sample_streams: Sequence[bytes], tagged_ycbcr: bool) -> None:
        stream = sample_streams[0] if sample_streams else b""
        wrapper, _, codestream = stream.partition(JPEG2000_SIGNATURE)
        if codestream[42:44] not in (b"\x01\x01", b""):  # The second component's sampling steps.
            self._is_ycbcr = True
            return
        # The codec undoes its own component transform, which encoders apply to RGB.
        has_transform = _find_coding_style(stream)[4:5] == b"\x01"
        default = _JP2_SYCC_BOX in wrapper or (tagged_ycbcr and not has_transform)
        components = _decode_valid(lambda data: self.decode_components(data, 4), sample_streams)
        self._is_ycbcr = infer_is_ycbcr(components, default)

    def decode(self, data: bytes, downsample: int, bits: int = 8) -> np.ndarray:
        """Return uint8 RGB, reduced by `downsample`. Samples of over 8 bits have `bits` significant bits."""
        # Deep wavelet levels alias more than a box filter does, so the last step is a box filter.
        codec_downsample = downsample if downsample <= 2 else downsample // 2
        pixels = convert_to_uint8(self.decode_components(data, codec_downsample), bits)
        if pixels.shape[2:] != (3,):
            raise CorruptTileError(f"expected 3 components, got shape {pixels.shape}")
        pixels = _reduce_image(pixels, downsample // codec_downsample)
        return convert_ycbcr_to_rgb(pixels) if self._is_ycbcr else pixels

    @staticmethod
    def decode_components(data: bytes, downsample: int = 1) -> np.ndarray:
        """Return the stored components, skipping the wavelet levels that `downsample` makes unnecessary."""
        import imagecodecs

        coding_style = _find_coding_style(data)
        # The arithmetic decoder accepts any bytes. Only many small precincts can give a valid stream such a zero run.
        if len(coding_style) < 10 or (not coding_style[0] & 1 and _LOST_SECTOR in data.rpartition(_EOI)[0]):
            raise CorruptTileError("no coding style segment, or a zeroed sector")
        skipped_levels = min(downsample.bit_length() - 1, coding_style[5])
        try:
            components = imagecodecs.jpeg2k_decode(data, skipres=skipped_levels, keepcolorspace=True)
        except (ValueError, RuntimeError) as error:
            raise CorruptTileError(str(error)) from error
        if skipped_levels:
            taps = _get_alignment_taps(1 << skipped_levels, is_reversible=coding_style[9] == 1)
            components = cv2.sepFilter2D(components, -1, taps, taps, borderType=cv2.BORDER_REPLICATE)
        return _reduce_image(components, downsample >> skipped_levels)


def _decode_valid(decode: Callable[[bytes], np.ndarray], streams: Sequence[bytes]) -> Iterator[np.ndarray]:
    for stream in streams:
        with suppress(CorruptTileError):
            yield decode(stream)


def _get_alignment_taps(downsample: int, is_reversible: bool) -> np.ndarray:
    """Return the filter that makes a wavelet's low-pass band match a box filter in position and sharpness.

    The band is centred on the first pixel of each box, and not on its middle. The sharpening was fitted on H&E images.
    """
    shift, sharpening = (downsample - 1) / (2 * downsample), (1 if is_reversible else 5) / 64
    return np.array([-sharpening, 1 - shift + 2 * sharpening, shift - sharpening], np.float32)


def _reduce_image(image: np.ndarray, factor: int) -> np.ndarray:
    if factor == 1:
        return image
    if any(padding := (-image.shape[0] % factor, -image.shape[1] % factor)):
        image = cv2.copyMakeBorder(image, 0, padding[0], 0, padding[1], cv2.BORDER_REPLICATE)
    return cv2.resize(image, (image.shape[1] // factor, image.shape[0] // factor), interpolation=cv2.INTER_AREA)


def _find_coding_style(data: bytes) -> bytes:
    """Return the COD segment's fields: 0 is the style, 4 the component transform, 5 the level count, 9 the wavelet."""
    offset = data.find(JPEG2000_SIGNATURE) + 2
    while data[offset : offset + 1] == b"\xff":
        if data[offset + 1 : offset + 2] == b"\x52":
            return data[offset + 4 : offset + 14]
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return b""


def _iterate_segments(stream: bytes) -> Iterator[bytes]:
    """Yield the marker segments of a JPEG stream that precede its scan."""
    offset = len(_SOI)
    while offset + 4 <= len(stream) and stream[offset] == 0xFF and stream[offset + 1] not in (0xD9, 0xDA):
        if stream[offset + 1] == 0xFF:  # A fill byte.
            offset += 1
            continue
        end = offset + 2 + int.from_bytes(stream[offset + 2 : offset + 4])
        yield stream[offset:end]
        offset = end


def _is_color_hint(segment: bytes) -> bool:
    return segment[4:9] in (b"JFIF\0", b"Adobe") and segment[1] in (0xE0, 0xEE)


def _is_subsampled(segments: list[bytes]) -> bool:
    return any(segment[1] in _FRAME_MARKERS and len(set(segment[11::3])) > 1 for segment in segments)


def _read_is_ycbcr(segments: list[bytes]) -> bool | None:
    """Return what a JPEG stream's own segments say of its colour space, by libjpeg's rules; None if nothing."""
    if hints := list(filter(_is_color_hint, segments)):
        return any(hint[1] == 0xE0 for hint in hints) or hints[-1][-1] != 0
    return False if any(segment[1] in _FRAME_MARKERS and segment[10::3] == b"RGB" for segment in segments) else None
