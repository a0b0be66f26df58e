"""Detection of truncated TIFF files. tifffile silently skips whatever lies past the end of a file."""

import operator
import os
from itertools import compress
from typing import Any

import tifffile


def is_tiff_complete(tiff: tifffile.TiffFile) -> bool:
    """Return whether the IFD chain of `tiff` is terminated, and all its SubIFDs and segments lie inside the file."""
    pages, offset_size = list(tiff.pages), tiff.tiff.offsetsize
    next_ifd_offset = os.pread(tiff.filehandle.fileno(), offset_size, tiff.pages.next_page_offset or 0)
    if not pages or next_ifd_offset != bytes(offset_size):
        return False
    subifd_offsets = [offset for page in pages for offset in page.subifds or ()]
    return max(subifd_offsets, default=0) < tiff.filehandle.size and all(map(is_page_complete, pages))


def is_page_complete(page: Any) -> bool:
    """Return whether a `TiffPage` or `TiffFrame` has pixels, and all its tiles or strips lie inside the file."""
    ends = compress(map(operator.add, page.dataoffsets, page.databytecounts), page.databytecounts)
    has_pixels = len(page.dataoffsets) == len(page.databytecounts) and bool(
        page.dataoffsets and page.keyframe.imagelength and page.keyframe.imagewidth
    )
    return has_pixels and max(ends, default=0) <= page.parent.filehandle.size
