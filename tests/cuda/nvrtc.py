"""NVRTC, NVIDIA's run-time compiler, loaded from its wheel. CuPy compiles with it, and it needs no GPU."""

import ctypes
import re
from functools import cache
from importlib import metadata
from typing import NamedTuple

from gpudcis.kernels.launch import COMPILE_OPTIONS, KERNEL_DIRECTORY, read_kernel_source

KERNEL_FILES = sorted(path.stem for path in KERNEL_DIRECTORY.glob("*.cu"))
_WHEELS = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


class KernelResources(NamedTuple):
    registers: int
    shared_bytes: int
    stack_bytes: int
    """Spilled registers, and arrays that did not fit in registers."""


@cache
def load_library():
    """Return libnvrtc, or None if no wheel is installed."""
    for wheel in (distribution for name in _WHEELS for distribution in metadata.distributions(name=name)):
        # The built-ins are loaded first, because libnvrtc opens them by bare name.
        paths = (
            next(file for file in wheel.files if file.name.startswith(f"{name}.so"))
            for name in ("libnvrtc-builtins", "libnvrtc")
        )
        return [ctypes.CDLL(path.locate()) for path in paths][-1]
    return None


def compile_source(source, *options):
    """Compile with the options that CuPy uses, and return the log. Raises RuntimeError on failure."""
    nvrtc, program, size = load_library(), ctypes.c_void_p(), ctypes.c_size_t()
    encoded_options = [option.encode() for option in (*COMPILE_OPTIONS, "-ftz=true", *options)]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"common.cuh", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(
        program, len(encoded_options), (ctypes.c_char_p * len(encoded_options))(*encoded_options)
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(log.value.decode())
    return log.value.decode()


def measure_resources(file_stem):
    """Return the resource usage of each kernel in `{file_stem}.cu` on sm_90. Raises RuntimeError on a warning."""
    log = compile_source(read_kernel_source(file_stem), "-arch=sm_90", "--ptxas-options=-v", "--no-cache")
    if "warning" in log:
        raise RuntimeError(log)

    def sum_reported(section, unit):
        return sum(map(int, re.findall(rf"(\d+) {unit}", section)))

    return {
        section.partition("'")[0]: KernelResources(
            *(sum_reported(section, unit) for unit in ("registers", "bytes smem", "bytes stack"))
        )
        for section in log.split("Compiling entry function '")[1:]
    }
