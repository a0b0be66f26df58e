"""The CPU and CUDA devices: array module, transfers, streams and kernel launches."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpudcis.errors import InputError
from gpudcis.kernels.launch import COMPILE_OPTIONS, convert_arguments, read_kernel_source

type Array = Any
"""A NumPy array on the CPU device, a CuPy array on a CUDA device."""


class Device:
    """The CPU device, and the interface of all devices. `xp` is the array module: NumPy or CuPy."""

    name = "cpu"
    cuda = False
    xp: Any = np

    def to_host(self, array: Array) -> np.ndarray:
        """Return `array` as a NumPy array; on a GPU this synchronises the current stream."""
        return np.asarray(array)

    def to_device(self, array: np.ndarray) -> Array:
        """Return the C-contiguous host `array` on the device. On a GPU the copy does not hold the GIL."""
        return array

    def upload_constant(self, table: np.ndarray) -> Array:
        """Return the device copy of a small read-only `table`. Copies are cached by content."""
        return table

    @contextmanager
    def use_worker_stream(self) -> Iterator[None]:
        """Run the enclosed work on a stream that no other thread uses, and synchronise it on exit."""
        yield

    def synchronise(self) -> None:
        """Wait for the current stream, and raise any pending CUDA error."""

    def launch(self, kernel: str, grid: Sequence[int], block: Sequence[int], *args: Any) -> None:
        """Launch `kernel`, named `"file.function"`, on the current stream; an empty `grid` is a no-op.

        Scalars in `args` are converted to the types of the signature. Raises TypeError if an array has another type, or
        if the device is not a GPU.
        """
        raise TypeError(f"{kernel} needs a CUDA device")


class CudaDevice(Device):
    """The first visible GPU."""

    name = "cuda"
    cuda = True

    def __init__(self, cupy: Any) -> None:
        cupy.cuda.runtime.getDeviceCount()
        self.xp = cupy
        # CuPy's memory pool is per stream, so streams are reused across threads and slides.
        self._idle_streams: deque[Any] = deque()
        self._upload_cached, self._compile_cached = lru_cache(256)(self._upload_table), cache(self._compile_kernel)

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def to_device(self, array: np.ndarray) -> Array:
        uploaded = self.xp.empty(array.shape, array.dtype)
        uploaded.set(array)
        return uploaded

    def upload_constant(self, table: np.ndarray) -> Array:
        return self._upload_cached(table.tobytes(), table.dtype, table.shape)

    @contextmanager
    def use_worker_stream(self) -> Iterator[None]:
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            # Blocking: it is ordered after the default stream, on which the main thread prepares shared arrays.
            stream = self.xp.cuda.Stream(non_blocking=False)
        try:
            with stream:
                yield
            stream.synchronize()
        finally:
            self._idle_streams.append(stream)

    def synchronise(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def launch(self, kernel: str, grid: Sequence[int], block: Sequence[int], *args: Any) -> None:
        if all(grid):
            self._compile_cached(kernel)(tuple(grid), tuple(block), convert_arguments(self.xp, kernel, args))

    def _upload_table(self, content: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> Array:
        table = self.xp.asarray(np.frombuffer(content, dtype).reshape(shape))
        self.synchronise()  # Other streams will read it.
        return table

    def _compile_kernel(self, kernel: str) -> Any:
        file_stem, function_name = kernel.split(".")
        return self.xp.RawModule(code=read_kernel_source(file_stem), options=COMPILE_OPTIONS).get_function(
            function_name
        )


CPU = Device()
_get_cuda_device = cache(CudaDevice)


def select_device(name: str = "auto") -> Device:
    """Return the device for `name`: `cpu`, `cuda`, or `auto` (the GPU if it is usable, otherwise the CPU).

    Raises InputError for any other name, and for `cuda` without a usable GPU.
    """
    if name not in ("auto", "cuda", "cpu"):
        raise InputError(f"unknown device {name!r}: use auto, cuda or cpu")
    if name == "cpu":
        return CPU
    try:
        import cupy

        return _get_cuda_device(cupy)
    except (ImportError, RuntimeError) as error:
        if name == "auto":
            return CPU
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"no usable GPU ({cause}): install the cuda13 or cuda12 extra on a machine with an NVIDIA driver, "
            "or use --device cpu"
        ) from error
