"""CUDA source compiled by g++ under host.hpp, and launched on NumPy arrays."""

import ctypes
import hashlib
import math
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from gpudcis.kernels.launch import WARP_SIZE, parse_signatures

HEADER = Path(__file__).with_name("host.hpp")
BUILD_DIRECTORY = Path(__file__).with_name("__pycache__")
COMMAND = ("g++", "-std=c++17", "-O1", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-x", "c++", "-")
_LAUNCH_LOCK = threading.Lock()


@cache
def _build_library(source):
    entries = "".join(
        f'extern "C" bool run_{name}(unsigned* sizes, void** values, bool reversed) '
        f"{{ return host::run_grid<{name}>(sizes, values, reversed); }}\n"
        for name in parse_signatures(source)
    )
    full_source = HEADER.read_text() + source + entries
    path = BUILD_DIRECTORY / f"{hashlib.sha256(repr((COMMAND, full_source)).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        BUILD_DIRECTORY.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD_DIRECTORY) as directory:
            subprocess.run([*COMMAND, "-o", Path(directory, path.name)], input=full_source.encode(), check=True)
            Path(directory, path.name).replace(path)
    return ctypes.CDLL(path)


def run_kernel(source, name, grid, block, arguments, reverse=False):
    """Run kernel `name` of `source`. `arguments` are NumPy arrays and scalars of exactly the types of its signature."""
    if not (math.prod(block) <= 1024 and math.prod(block) % WARP_SIZE == 0 and max(grid[1:], default=0) < 2**16):
        raise RuntimeError(f"{name}: cannot launch a grid of {grid} blocks of {block}")
    sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    argument_buffers = [
        np.array(np.uintp(argument.ctypes.data) if isinstance(argument, np.ndarray) else argument)
        for argument in arguments
    ]
    values = (ctypes.c_void_p * len(argument_buffers))(*(argument.ctypes.data for argument in argument_buffers))
    with _LAUNCH_LOCK:
        entry = getattr(_build_library(source), f"run_{name}")
        entry.restype = ctypes.c_bool
        if not entry(sizes, values, ctypes.c_bool(reverse)):
            raise RuntimeError(f"{name}: only some threads reached a barrier")
