"""One DICOM whole-slide file: its header, the location of each frame, and the frames' pixels.

A level can have 100,000 frames, so nothing here builds a pydicom object per frame.
"""

import mmap
import os
import re
import struct
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_partial

from gpudcis.errors import SlideError
from gpudcis.slides.base import CorruptTileError, UnsupportedFormatError, make_truncation_error
from gpudcis.slides.formats.codecs import Jpeg2000Decoder, JpegDecoder, list_largest_tiles
from gpudcis.slides.formats.samples import convert_to_uint8, convert_ycbcr_to_rgb
from gpudcis.slides.pixel_size import PixelSize, parse_pixel_size

_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG_XL_SYNTAXES = ("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112")
_NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_SYNTAXES = (
    *(*_JPEG_SYNTAXES, *_JPEG_XL_SYNTAXES, *_NATIVE_SYNTAXES),
    *(*uid.JPEG2000TransferSyntaxes, *uid.JPEGLSTransferSyntaxes, uid.RLELossless),
)
_REQUIRED_KEYWORDS = ("Rows", "Columns", "TotalPixelMatrixRows", "TotalPixelMatrixColumns")
_ASSOCIATED_FLAVORS = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}

_PER_FRAME_GROUPS_TAG = 0x52009230
_ITEM_TAG, _SEQUENCE_END_TAG = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_ITEM_HEADER_SIZE = 8
_EXPLICIT_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00(?:OB|OW|UN)\0\0....", re.DOTALL)
_IMPLICIT_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00....", re.DOTALL)
_EXTENDED_OFFSET_TABLE = b"\xe0\x7f\x01\x00OV\0\0"
_COLUMN_POSITION, _ROW_POSITION = b"\x48\x00\x1e\x02", b"\x48\x00\x1f\x02"
_Z_OFFSET, _OPTICAL_PATH_ID = b"\x40\x00\x4a\x07", b"\x48\x00\x06\x01"


def read_header(file: BinaryIO) -> Dataset:
    """Return the attributes that precede the per-frame groups and the pixel data, and leave `file` positioned there."""
    return read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG)


def get_first_item(dataset: Dataset, *sequence_keywords: str) -> Dataset:
    """Return the first item of nested sequences; an empty dataset if one of them is absent or empty."""
    for keyword in sequence_keywords:
        dataset = (dataset.get(keyword) or [Dataset()])[0]
    return dataset


def is_volume(header: Dataset) -> bool:
    """Return whether `header` is that of a pyramid level, and not of a label, an overview or a thumbnail."""
    frame_type = get_first_item(header, "SharedFunctionalGroupsSequence", "WholeSlideMicroscopyImageFrameTypeSequence")
    flavors = set(re.findall(r"\w+", str(header.get("ImageType") or frame_type.get("FrameType") or "").upper()))
    return "VOLUME" in flavors or not (flavors & _ASSOCIATED_FLAVORS or header.get("SpecimenLabelInImage") == "YES")


def get_pixel_size(header: Dataset) -> PixelSize | None:
    """Return the (x, y) pixel size in µm that `header` states, if any."""
    measures = get_first_item(header, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence")
    try:
        row_spacing, column_spacing = measures.get("PixelSpacing") or header.get("PixelSpacing")
    except (TypeError, ValueError):
        return None
    return parse_pixel_size(column_spacing, row_spacing, 1000)


class DicomInstance:
    """The frames of the file at `path`. `file` is positioned where `read_header` left it when it returned `header`."""

    def __init__(self, path: Path, file: BinaryIO, header: Dataset) -> None:
        self.header, self._descriptor = header, file.fileno()
        self._syntax = header.file_meta.TransferSyntaxUID
        self._photometric = header.get("PhotometricInterpretation") or ""
        self.dtype = np.dtype("<u2" if header.get("BitsAllocated") == 16 else "u1")
        is_deep_jpeg = self._syntax in _JPEG_SYNTAXES and self.dtype.itemsize > 1
        if self._syntax not in _SYNTAXES or is_deep_jpeg:
            raise UnsupportedFormatError(f"its encoding, {self._syntax.name}, is not supported")
        pattern = _IMPLICIT_PIXEL_DATA if self._syntax == uid.ImplicitVRLittleEndian else _EXPLICIT_PIXEL_DATA
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as content:
            if not (match := pattern.search(content, file.tell())):
                raise make_truncation_error(path)
            preceding, pixel_offset, file_size = content[file.tell() : match.start()], match.end(), len(content)
        if missing := [keyword for keyword in _REQUIRED_KEYWORDS if not header.get(keyword)]:
            raise SlideError(f"{path}: its header lacks {', '.join(missing)}: export the slide again")
        self._frame_groups, _, extended_table = preceding.partition(_EXTENDED_OFFSET_TABLE)
        self.frame_count = int(header.get("NumberOfFrames") or 1)
        self.frame_shape = int(header.Rows), int(header.Columns)
        self.shape = int(header.TotalPixelMatrixRows), int(header.TotalPixelMatrixColumns)
        if self._syntax in _NATIVE_SYNTAXES:
            samples_per_pixel = 2 if self._photometric == "YBR_FULL_422" else 3
            frame_size = self.frame_shape[0] * self.frame_shape[1] * samples_per_pixel * self.dtype.itemsize
            stored_count = min(self.frame_count, (file_size - pixel_offset) // frame_size)
            self._offsets = pixel_offset + frame_size * np.arange(stored_count + 1)
        else:
            self._offsets = self._locate_frames(pixel_offset, file_size, extended_table)
        if len(self._offsets) != self.frame_count + 1 or self._offsets[-1] > file_size:
            raise make_truncation_error(path)
        self.frame_sizes = np.diff(self._offsets) - (0 if self._syntax in _NATIVE_SYNTAXES else _ITEM_HEADER_SIZE)

    @property
    def max_downsample(self) -> int:
        """The largest factor by which the codec can reduce a frame while it decodes."""
        return self._decoder.max_downsample if self._decoder else 1

    def read_positions(self) -> np.ndarray | None:
        """Return the zero-based (y, x) of each frame in the level; None if the frames do not each state one."""
        columns = []
        for tag in (_ROW_POSITION, _COLUMN_POSITION):
            values = re.findall(re.escape(tag) + rb"(?:SL\x04\0|\x04\0\0\0)(....)", self._frame_groups, re.DOTALL)
            columns.append(np.frombuffer(b"".join(values), "<i4"))
        if all(len(column) == self.frame_count for column in columns):
            return np.column_stack(columns).astype(np.int64) - 1
        shared = get_first_item(self.header, "SharedFunctionalGroupsSequence", "PlanePositionSlideSequence")
        position = [shared.get(f"{axis}PositionInTotalImagePixelMatrix") for axis in ("Row", "Column")]
        return np.array([position]) - 1 if self.frame_count == 1 and None not in position else None

    def read_z_offsets(self) -> np.ndarray:
        """Return the Z offset of each frame, which is that of the file if the frames do not state one."""
        if (texts := self._read_frame_texts(_Z_OFFSET, b"DS")) is not None:
            return np.array([float(text or 0) for text in texts])
        shared = get_first_item(self.header, "SharedFunctionalGroupsSequence", "PlanePositionSlideSequence")
        position = shared or get_first_item(self.header, "TotalPixelMatrixOriginSequence")
        return np.full(self.frame_count, float(position.get("ZOffsetInSlideCoordinateSystem") or 0))

    def read_optical_path_ids(self) -> np.ndarray | None:
        """Return the optical path identifier of each frame, or None if the frames do not each state one."""
        texts = self._read_frame_texts(_OPTICAL_PATH_ID, b"SH")
        return None if texts is None else np.array([text.decode("latin-1") for text in texts])

    def decode_frame(self, index: int, downsample: int, bits: int) -> np.ndarray | None:
        """Return frame `index` as uint8 RGB, or None if it is empty. Raises `CorruptTileError`.

        It is reduced by `downsample`, up to `max_downsample`. 16-bit samples have `bits` significant bits.
        """
        if self._decoder:
            data = self._read_frame(index)
            return self._decoder.decode(data, downsample, bits) if data else None
        if (samples := self.decode_samples(index)) is None:
            return None
        pixels = convert_to_uint8(samples, bits)
        is_ycbcr = self._photometric.startswith("YBR_FULL") and self._syntax not in _JPEG_XL_SYNTAXES
        return convert_ycbcr_to_rgb(pixels) if is_ycbcr else pixels

    def decode_samples(self, index: int) -> np.ndarray | None:
        """Return the stored samples of a frame that is not JPEG, with shape (height, width, 3); None if it is empty."""
        import imagecodecs

        if not (data := self._read_frame(index)):
            return None
        try:
            if self._syntax in uid.JPEG2000TransferSyntaxes:
                return Jpeg2000Decoder.decode_components(data)
            if self._syntax in _JPEG_XL_SYNTAXES:
                samples, is_planar = imagecodecs.jpegxl_decode(data), False
            elif self._syntax in uid.JPEGLSTransferSyntaxes:
                samples = imagecodecs.jpegls_decode(data)
                is_planar = samples.shape[-1] != 3
            elif self._syntax == uid.RLELossless:
                samples, is_planar = np.frombuffer(imagecodecs.dicomrle_decode(data, self.dtype), self.dtype), True
            elif self._photometric == "YBR_FULL_422":  # Two pixels are stored as Y, Y, Cb, Cr.
                samples, is_planar = np.frombuffer(data, self.dtype).reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]], False
            else:
                samples, is_planar = np.frombuffer(data, self.dtype), self.header.get("PlanarConfiguration") == 1
            if is_planar:
                return np.dstack(list(samples.reshape(3, *self.frame_shape)))
            return samples.reshape(*self.frame_shape, 3)
        except (ValueError, RuntimeError) as error:
            raise CorruptTileError(str(error)) from error

    @cached_property
    def _decoder(self) -> JpegDecoder | Jpeg2000Decoder | None:
        if self._syntax not in (*_JPEG_SYNTAXES, *uid.JPEG2000TransferSyntaxes):
            return None
        streams = [self._read_frame(index) for _, index in list_largest_tiles(self.frame_sizes[None])]
        if self._syntax in _JPEG_SYNTAXES:
            return JpegDecoder(streams, self._photometric != "RGB")
        return Jpeg2000Decoder(streams, self._photometric.startswith("YBR_FULL"))

    def _read_frame(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2].tolist()
        data = os.pread(self._descriptor, end - start, start)
        if self._syntax in _NATIVE_SYNTAXES:
            return data
        fragments, offset = [], 0
        while offset < len(data):
            start = offset + _ITEM_HEADER_SIZE
            offset = start + int.from_bytes(data[offset + 4 : start], "little")
            fragments.append(data[start:offset])
        return b"".join(fragments)

    def _read_frame_texts(self, tag: bytes, value_representation: bytes) -> list[bytes] | None:
        pattern = re.escape(tag) + rb"(?:%b([\0-\x40])\0|([\0-\x40])\0\0\0)(?=(.{0,64}))" % value_representation
        matches = re.findall(pattern, self._frame_groups, re.DOTALL)
        texts = [text[: ord(explicit or implicit)].strip(b" \0") for explicit, implicit, text in matches]
        return texts if len(texts) == self.frame_count else None

    def _locate_frames(self, pixel_offset: int, file_size: int, extended_table: bytes) -> np.ndarray:
        """Return the offset of each frame's first fragment, then the end of the last frame."""
        (table_size,) = struct.unpack("<4xI", os.pread(self._descriptor, _ITEM_HEADER_SIZE, pixel_offset))
        first_offset = pixel_offset + _ITEM_HEADER_SIZE + table_size
        if extended_table:
            table = np.frombuffer(extended_table[4 : 4 + int.from_bytes(extended_table[:4], "little")], "<i8")
        else:
            table_offset = pixel_offset + _ITEM_HEADER_SIZE
            table = np.frombuffer(os.pread(self._descriptor, min(table_size, file_size), table_offset), "<u4")
        offsets = first_offset + table.astype(np.int64)
        is_valid = len(offsets) == self.frame_count and table[0] == 0 and (np.diff(offsets) >= _ITEM_HEADER_SIZE).all()
        if is_valid and os.pread(self._descriptor, 4, int(offsets[-1])) == _ITEM_TAG:
            return np.append(offsets, self._walk_fragments(int(offsets[-1]), file_size)[0][-1])
        # Offset tables are optional, and some are wrong.
        fragment_offsets, signatures = self._walk_fragments(first_offset, file_size)
        if len(signatures) == self.frame_count:
            return np.array(fragment_offsets)
        frame_signature = next(filter(None, signatures), b"")
        return np.array(fragment_offsets)[[*(signature in (frame_signature, b"") for signature in signatures), True]]

    def _walk_fragments(self, offset: int, file_size: int) -> tuple[list[int], list[bytes]]:
        """Return the offset of each fragment from `offset` and the end of the last, and each one's first bytes."""
        offsets, signatures = [offset], []
        while (start := os.pread(self._descriptor, _ITEM_HEADER_SIZE + 3, offset)).startswith(_ITEM_TAG):
            size = int.from_bytes(start[4:_ITEM_HEADER_SIZE], "little")
            offset += _ITEM_HEADER_SIZE + size
            offsets.append(offset)
            signatures.append(start[_ITEM_HEADER_SIZE:] if size else b"")
        if not signatures or (offset != file_size and not start.startswith(_SEQUENCE_END_TAG)):
            raise EOFError("the fragments do not end at a sequence delimiter")
        return offsets, signatures
