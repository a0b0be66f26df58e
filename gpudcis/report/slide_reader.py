"""Reading an analysed slide again, for images at a higher resolution than the result holds."""

import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import PyramidSlide, open_slide
from gpudcis.slides.decoders.registry import DECODERS
from gpudcis.slides.info import SlideInfo

_MIN_MPP = 0.4
_get_geometry = attrgetter("width", "height", "mpp")


def get_extent_um(info: SlideInfo) -> np.ndarray:
    """Return the slide's (width, height) in µm."""
    return np.array([info.width, info.height]) * info.mpp


class LazySlideReader(ExitStack):
    """A context manager that opens the slide at `path` on the first read, with the decoder that `provenance` names.

    Nothing is read from a file whose dimensions or pixel size differ from `info`. Safe across threads.
    The slide is closed on exit, or else when the last reference to the reader is dropped.
    """

    def __init__(self, path: Path, info: SlideInfo, provenance: Mapping[str, Any]) -> None:
        super().__init__()
        self._path, self.info, self._lock = path, info, threading.Lock()
        reading = provenance.get("settings", {}).get("reading", {})
        decoder = reading.get("decoder", "auto")
        # The GPU decoders read tiled TIFF, with the same pixels as the host's decoder.
        is_gpu_decoder = decoder in DECODERS and (DECODERS[decoder].reader or DECODERS[decoder].kernel_reader)
        self._settings = ReadingSettings.model_validate(reading | {"decoder": "tiff" if is_gpu_decoder else decoder})

    @property
    def is_readable(self) -> bool:
        """Whether the slide opens and matches `info`."""
        with self._lock:
            return self._slide is not None

    def select_mpp(self, length_um: float, max_pixels: int) -> float:
        """Return the finest pixel size at which `length_um` fits in `max_pixels`.

        It is the scan's pixel size times a power of two, which is the fastest to read.
        """
        scan_mpp = max(self.info.mpp)
        return scan_mpp * 2 ** max(0, math.ceil(math.log2(max(length_um / max_pixels, _MIN_MPP) / scan_mpp)))

    def read_region(self, mpp: float, y: int, x: int, height: int, width: int) -> np.ndarray | None:
        """As `Slide.read_region`, but return None if the slide is missing, changed or unreadable."""
        with suppress(SlideError):
            return self._slide.read_region(mpp, y, x, height, width) if self.is_readable and self._slide else None
        return None

    @cached_property
    def _slide(self) -> PyramidSlide | None:
        mpp_override = self.info.mpp[0] if self.info.mpp[0] == self.info.mpp[1] else None
        with suppress(SlideError):
            slide = open_slide(self._path, mpp=mpp_override, settings=self._settings)
            self.callback(weakref.finalize(self, slide.close))
            return slide if _get_geometry(slide.info) == _get_geometry(self.info) else None
        return None
