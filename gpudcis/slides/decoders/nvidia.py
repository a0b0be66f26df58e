"""NVIDIA's decoders of tiled TIFF. Each implements `validation.LibraryReader`."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.slides.base import UnsupportedFormatError
from gpudcis.slides.formats.tiff import TiffSource
from gpudcis.slides.pool import HandlePool
from gpudcis.utils.geometry import Box
from gpudcis.utils.resources import read_resource_limits

CPU_ONLY_DEVICE = -99999
"""NVIMGCODEC_DEVICE_CPU_ONLY, which the Python module does not export."""


def _import_library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnsupportedFormatError("it is not installed: install the cuda13 or cuda12 extra") from error


class NvImageCodecReader:
    """Decodes with nvImageCodec, directly into GPU memory."""

    def __init__(self, source: TiffSource, device: Device) -> None:
        self._library, self._device = _import_library("nvidia.nvimgcodec"), device
        path, offsets = source.path, [pages[0].offset for pages in source.pages]
        # A stream has one file position, so threads do not share it. Offsets reach levels that are SubIFDs too.
        self._streams = HandlePool(
            lambda: [self._library.CodeStream(path, bitstream_offset=offset) for offset in offsets]
        )
        self._parameters = self._library.DecodeParams(apply_exif_orientation=False)

    def read_region(self, level: int, box: Box) -> Array:
        xp = self._device.xp
        cuda_stream = xp.cuda.get_current_stream().ptr if self._device.cuda else 0
        with self._streams.borrow() as streams, _get_decoder_pool(self._device.cuda).borrow() as decoder:
            region = streams[level].get_sub_code_stream(region=self._library.Region(*box))
            image = decoder.decode(region, params=self._parameters, cuda_stream=cuda_stream)
            pixels = None if image is None else xp.asarray(image).copy()
        if pixels is None:
            raise RuntimeError("it could not decode the tiles")
        return pixels

    def close(self) -> None:
        self._streams.clear()


@cache
def _get_decoder_pool(cuda: bool) -> HandlePool[Any]:
    """Decoders are slow to create, so all slides share them."""
    library = _import_library("nvidia.nvimgcodec")
    backend_kinds = library.BackendKind
    if not cuda:
        return HandlePool(lambda: library.Decoder(CPU_ONLY_DEVICE, backends=[library.Backend(backend_kinds.CPU_ONLY)]))
    # By default it falls back to libtiff, which is slower than the decoders that come next.
    gpu_backends = [
        library.Backend(kind)
        for kind in (backend_kinds.HW_GPU_ONLY, backend_kinds.GPU_ONLY, backend_kinds.HYBRID_CPU_GPU)
    ]
    return HandlePool(lambda: library.Decoder(backends=gpu_backends))


class CuCimReader:
    """Decodes in cuCIM's CPU threads and uploads, which is cuCIM's fastest mode."""

    decodes_on = "cpu"

    def __init__(self, source: TiffSource, device: Device) -> None:
        if self.decodes_on == "cuda" and not device.cuda:
            raise UnsupportedFormatError("it needs a GPU")
        if source.focal_plane_count > 1:
            raise UnsupportedFormatError("it cannot choose a focal plane")
        self._device, self._image = device, _import_library("cucim.clara").CuImage(str(source.path))
        resolutions = self._image.resolutions
        shapes = [(height, width) for width, height in resolutions["level_dimensions"]]
        if any(level.shape not in shapes for level in source.levels):
            raise UnsupportedFormatError("it does not find the slide's levels")
        self._levels = [shapes.index(level.shape) for level in source.levels]
        self._downsamples, self._cpu_count = resolutions["level_downsamples"], read_resource_limits().cpu_count

    def read_region(self, level: int, box: Box) -> Array:
        level = self._levels[level]
        # cuCIM divides by this float and truncates, so pass the centre of the pixel.
        location = [int((edge + 0.5) * self._downsamples[level]) for edge in (box.left, box.top)]
        worker_count = self._cpu_count if self.decodes_on == "cpu" else 0
        region = self._image.read_region(
            location, box.shape[::-1], level, num_workers=worker_count, device=self.decodes_on
        )
        xp = self._device.xp
        return xp.array(np.asarray(region) if self.decodes_on == "cpu" else xp.asarray(region))

    def close(self) -> None:
        self._image.close()


class CuCimCudaReader(CuCimReader):
    """Decodes with cuCIM, directly into GPU memory."""

    decodes_on = "cuda"
