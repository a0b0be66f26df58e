"""Checks whether a slide's files are fully copied. A copy can stall, or preallocate its size before writing data."""

import configparser
import logging
import os
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

_TAIL_BYTES = 4096
_SAMPLED_SEGMENT_COUNT = 64
_TRUNCATED, _UNWRITTEN = "is truncated", "has parts that are not yet written"
_DICOM_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
_DICOM_UNDEFINED_LENGTH = 0xFFFFFFFF

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Partly written files are expected here.


def get_incomplete_reason(files: Sequence[Path]) -> str | None:
    """Return why a slide's `files` (main file first) appear incomplete, or None. A false alarm only delays it."""
    for path in files:
        if os.path.isdir(path):  # noqa: PTH112 - never raises
            continue
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
                reason = _check_file(file, os.fstat(file.fileno()).st_size, is_companion=path != files[0])
            reason = reason or _check_companions_exist(path)
        except OSError as error:
            reason = f"cannot be read: {error.strerror}"
        except Exception:  # The parsers raise many exception types for a truncated file.
            reason = _TRUNCATED
        if reason:
            return f"{path.name} {reason}"
    return None


def _check_file(file: BinaryIO, size: int, *, is_companion: bool) -> str | None:
    head, tail = _read_range(file, 0, 132), _read_range(file, max(0, size - _TAIL_BYTES), _TAIL_BYTES)
    if not size:
        return None if is_companion else "is empty"
    if head[128:] == b"DICM":
        return _check_dicom(file, size, tail)
    if head[:2] in (b"II", b"MM"):
        return _check_tiff(file, size)
    if head.startswith(b"\x89PNG"):
        return None if is_companion or b"IEND" in tail else _TRUNCATED
    if head.startswith(b"\xff\xd8") and not is_companion:
        return None if b"\xff\xd9" in tail else _TRUNCATED
    if not is_companion and not any(head):
        return _UNWRITTEN
    return _UNWRITTEN if len(tail) == _TAIL_BYTES and not any(tail) else None


def _check_tiff(file: BinaryIO, size: int) -> str | None:
    import tifffile

    from gpudcis.slides.formats.tiff_integrity import is_tiff_complete

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if not is_tiff_complete(tiff):
            return _TRUNCATED
        for page in tiff.pages:
            pairs = zip(page.dataoffsets, page.databytecounts, strict=True)
            if not (segments := sorted((offset, offset + count) for offset, count in pairs if count)):
                return _UNWRITTEN
            sample = [*segments[:: max(1, len(segments) // _SAMPLED_SEGMENT_COUNT)], segments[-1]]
            if page.compression == tifffile.COMPRESSION.NONE:  # Zeros can be black pixels, except at the file's end.
                sample = [segments[-1]] if segments[-1][1] == size else []
            if not all(any(_read_range(file, max(start, end - 64), min(64, end - start))) for start, end in sample):
                return _UNWRITTEN
    return None


def _check_dicom(file: BinaryIO, size: int, tail: bytes) -> str | None:
    import pydicom

    file.seek(0)
    is_implicit = pydicom.dcmread(file, stop_before_pixels=True).file_meta.TransferSyntaxUID.is_implicit_VR
    tag, length = struct.unpack("<4sI" if is_implicit else "<4s4xI", file.read(8 if is_implicit else 12))
    if not tag.startswith(b"\xe0\x7f"):
        return _UNWRITTEN
    if length == _DICOM_UNDEFINED_LENGTH:
        return None if _DICOM_SEQUENCE_DELIMITER in tail else _TRUNCATED
    return _TRUNCATED if file.tell() + length > size else None if any(tail) else _UNWRITTEN


def _check_companions_exist(path: Path) -> str | None:
    """Check the files that the index of an MRXS, VMS or VMU slide names."""
    suffix = path.suffix.lower()
    if suffix not in (".mrxs", ".vms", ".vmu"):
        return None
    index_path = path.with_suffix("") / "Slidedat.ini" if suffix == ".mrxs" else path
    if not index_path.exists():
        return f"lacks {index_path.parent.name}/{index_path.name}"
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(index_path.read_text(encoding="utf-8-sig", errors="replace"))
    values = (value for section in parser.values() for value in section.values())
    names = [value for value in values if value.lower().endswith((".dat", ".jpg", ".ngr", ".opt"))]
    if not names:
        return _TRUNCATED
    return next((f"lacks {name}" for name in names if not (index_path.parent / name).exists()), None)


def _read_range(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)
