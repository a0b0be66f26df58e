"""One version of a result directory, with its regions, images and slide loaded on first use."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from gpudcis.batch.state.catalog import find_slide_file
from gpudcis.batch.state.metadata import read_metadata
from gpudcis.errors import GpudcisError, InputError
from gpudcis.report import images, load_result
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.schema import RECORD_FILE, read_record
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.server.tiles import ImagePyramid, TileGrid
from gpudcis.slides.digest import compute_slide_digest
from gpudcis.slides.info import SlideInfo

type Layer = Literal["slide", "overview", "tissue"]


class ResultChangedError(GpudcisError):
    """The result or its slide was replaced after the client loaded it."""

    def __init__(self) -> None:
        super().__init__("the result or its slide file has changed; reload the page")


def read_file_version(path: Path) -> str | None:
    """Return a token that changes when the file at `path` is replaced or written; None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return hashlib.sha256(f"{status.st_ino} {status.st_mtime_ns} {status.st_size}".encode()).hexdigest()[:12]


class OpenResult:
    """The result in `directory`. Safe across threads. Raises `InputError` if it cannot be viewed.

    `get_slide_digest` is called if result.json holds no digest.
    """

    def __init__(self, directory: Path, get_slide_digest: Callable[[], str | None]) -> None:
        self.directory = directory
        self.version = read_file_version(directory / RECORD_FILE)
        self.record = read_record(directory)
        digest = self.record.slide_digest or (get_slide_digest() if self.record.slide else None)
        if self.record.slide is None or digest is None:
            raise InputError(self.record.error or "the result does not identify its slide; analyse the slide again")
        self.info: SlideInfo = self.record.slide
        self.slide_digest: str = digest
        self.extent_um: tuple[float, float] = tuple(get_extent_um(self.info).tolist())
        self._values: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    @property
    def result_key(self) -> str:
        """Identifies the model, the thresholds and any region of interest, and so the flags that a reviewer sees."""
        record = self.record
        return f"{record.model_digest} {record.threshold} {record.invasive_threshold} {record.roi_mm2}"

    @property
    def is_current(self) -> bool:
        """Whether the directory still holds this version."""
        return read_file_version(self.directory / RECORD_FILE) == self.version

    def get_cached[Value](self, key: str, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, called once for each `key`. Raises `ResultChangedError` if the result was replaced."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                value = compute()
                if not self.is_current:
                    raise ResultChangedError
                self._values[key] = value
            return self._values[key]

    def get_file(self, name: str) -> Path:
        """Return the path of the result's file `name`. Raises `InputError` if it is missing or a symbolic link."""
        path = self.directory / name
        if path.is_symlink() or not path.is_file():
            raise InputError(f"{name} is missing from the result; analyse the slide again")
        return path

    def get_regions(self) -> RankedRegions:
        """Return the model's regions."""
        return self.get_cached("regions", lambda: RankedRegions(load_result(self.directory, pictures=False)))

    def get_overview(self) -> ImagePyramid:
        """Return the stored RGB overview."""
        return self._get_pyramid(images.OVERVIEW_FILE, images.read_jpeg, cv2.INTER_LINEAR)

    def get_tissue_map(self) -> ImagePyramid:
        """Return the stored map of `DisplayClass` values."""
        return self._get_pyramid(images.TISSUE_FILE, images.read_png, cv2.INTER_NEAREST_EXACT)

    def get_reader(self) -> LazySlideReader | None:
        """Return a reader of the slide; None if its file is missing, unreadable or now holds another slide."""
        path, version, reader = self._values.get("reader", (None, None, None))
        if reader is None or read_file_version(path) != version:
            with self._locks.setdefault("reader", threading.Lock()):
                path, version, reader = self._values.get("reader", (None, None, None))
                if reader is None or read_file_version(path) != version:
                    path, version, reader = self._values["reader"] = self._open_reader()
        return reader

    def get_grid(self, layer: Layer) -> TileGrid:
        """Return the pixel grid of `layer`."""
        if layer == "slide":
            return TileGrid(self.extent_um, min(self.info.mpp))
        return (self.get_overview() if layer == "overview" else self.get_tissue_map()).grid

    def encode_tile(self, layer: Layer, level: int, column: int, row: int) -> bytes | None:
        """Return a tile as PNG for the tissue map and as JPEG otherwise; None if it is outside the layer."""
        grid = self.get_grid(layer)
        if (box := grid.get_tile_box(level, column, row)) is None:
            return None
        if layer == "tissue":
            tile = self.get_tissue_map().read_box(grid.get_shape(level), box)
            return images.encode_tissue_png(tile)
        mpp, overview = grid.mpp * 2**level, self.get_overview()
        # Coarse tiles come from the overview: on a slide without a pyramid, each would decode much of the file.
        if mpp >= overview.grid.mpp:
            return images.encode_jpeg(overview.read_box(grid.get_shape(level), box))
        reader = self.get_reader()
        pixels = reader.read_region(mpp, box.top, box.left, *box.shape) if reader else None
        if pixels is None:
            raise ResultChangedError
        return images.encode_jpeg(pixels)

    def _get_pyramid(self, name: str, read_image: Callable[[Path], np.ndarray], interpolation: int) -> ImagePyramid:
        try:
            return self.get_cached(
                name, lambda: ImagePyramid(read_image(self.get_file(name)), self.extent_um, interpolation)
            )
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"{name} is damaged ({error}); analyse the slide again") from error

    def _find_slide_file(self) -> Path | None:
        if read_metadata(self.directory):
            return find_slide_file(self.directory)
        with suppress(OSError):  # Written through the Python API, with no metadata file.
            return Path(self.record.path) if compute_slide_digest(self.record.path) == self.slide_digest else None
        return None

    def _open_reader(self) -> tuple[Path | None, str | None, LazySlideReader | None]:
        path = self._find_slide_file() if self.is_current else None
        if path is None:
            return None, None, None
        version, reader = read_file_version(path), LazySlideReader(path, self.info, self.record.provenance)
        # The reader is not closed on eviction, since requests may still be using it.
        return (path, version, reader) if reader.is_readable else (None, None, None)
