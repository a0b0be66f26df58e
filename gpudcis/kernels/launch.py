"""CUDA kernel sources, signatures and launch configurations, and the decorator for CPU kernels."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from gpudcis.utils.geometry import ceil_divide

KERNEL_DIRECTORY = Path(__file__).parent
# Fused multiply-adds round differently from the CPU implementations.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")
WARP_SIZE, WARPS_PER_BLOCK = 32, 8
"""Must match common.cuh."""

_KERNEL_PATTERN = re.compile(r'extern "C" __global__ void (\w+)\(([^)]*)\)')
_PARAMETER_PATTERN = re.compile(r"\s*(const )?([\w ]+?)(\*)?(?: __restrict__)? (\w+)(?:,|$)")
_DTYPES = {
    "byte": np.uint8,
    "unsigned char": np.uint8,
    "signed char": np.int8,
    "short": np.int16,
    "int": np.int32,
    "long long": np.int64,
    "float": np.float32,
    "double": np.float64,
}

type LaunchConfig = tuple[tuple[int, ...], tuple[int, ...]]
"""The grid size and the block size."""


class KernelParameter(NamedTuple):
    """One parameter of a CUDA kernel. `is_writable` is true unless it is declared `const`."""

    name: str
    dtype: Any
    is_array: bool
    is_writable: bool


@cache
def read_kernel_source(file_stem: str) -> str:
    """Return common.cuh followed by `{file_stem}.cu`.

    The header is concatenated instead of included, so that editing it invalidates CuPy's kernel cache.
    """
    header, body = ((KERNEL_DIRECTORY / name).read_text(encoding="utf-8") for name in ("common.cuh", f"{file_stem}.cu"))
    return f'{header}\n#line 1 "{file_stem}.cu"\n{body}'


@cache
def parse_signatures(source: str) -> dict[str, list[KernelParameter]]:
    """Return the parameters of each `extern "C"` kernel in `source`, by function name."""
    return {
        function_name: [
            KernelParameter(name, _DTYPES[type_name], bool(pointer), not const)
            for const, type_name, pointer, name in _PARAMETER_PATTERN.findall(parameters)
        ]
        for function_name, parameters in _KERNEL_PATTERN.findall(source)
    }


@cache
def _get_parameters(kernel: str) -> list[KernelParameter]:
    file_stem, function_name = kernel.split(".")
    return parse_signatures(read_kernel_source(file_stem))[function_name]


def convert_arguments(xp: Any, kernel: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """Return `values` converted to the signature of `kernel`; strided read-only arrays are copied.

    CuPy passes raw pointers, so a wrong dtype or stride would silently corrupt the result. Raises TypeError for a host
    array, a wrong dtype or a strided output, and ValueError for a wrong argument count.
    """
    arguments = []
    for (name, dtype, is_array, is_writable), value in zip(_get_parameters(kernel), values, strict=True):
        if not is_array:
            value = dtype(value)
        elif not isinstance(value, xp.ndarray) or value.dtype != dtype:
            raise TypeError(f"{kernel}: {name} must be a device array of {dtype.__name__}")
        elif not value.flags.c_contiguous:
            if is_writable:
                raise TypeError(f"{kernel}: {name} must be contiguous")
            value = xp.ascontiguousarray(value)
        arguments.append(value)
    return tuple(arguments)


def configure_pixel_threads(height: int, width: int, depth: int = 1) -> LaunchConfig:
    """Return a launch configuration with one thread per pixel of `depth` planes."""
    return (ceil_divide(width, WARP_SIZE), ceil_divide(height, WARPS_PER_BLOCK), depth), (WARP_SIZE, WARPS_PER_BLOCK)


def configure_item_threads(item_count: int) -> LaunchConfig:
    """Return a launch configuration with one thread per item."""
    return (ceil_divide(item_count, (WARP_SIZE * WARPS_PER_BLOCK)),), (WARP_SIZE * WARPS_PER_BLOCK,)


def configure_item_warps(item_count: int, depth: int = 1) -> LaunchConfig:
    """Return a launch configuration with one warp per item and plane; blockIdx.y is the plane."""
    return (ceil_divide(item_count, WARPS_PER_BLOCK), depth), (WARP_SIZE, WARPS_PER_BLOCK)


# nogil lets threads process several blocks at once; fastmath stays off so that results are bit-identical to CUDA.
compile_cpu_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
