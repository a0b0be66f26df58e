"""An emulated GPU: the package's own CUDA code path, on a fake of CuPy."""

import sys
from contextlib import contextmanager

import pytest

from gpudcis.kernels.device import select_device
from tests.cuda import fake_cupy


@contextmanager
def emulate_gpu(reverse_threads=False):
    """Make `--device cuda` select the emulated device, with slides decoded on the host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", fake_cupy)
        for decoder in ("nvidia.nvimgcodec", "cucim.clara"):
            patch.setitem(sys.modules, decoder, None)
        patch.setattr(fake_cupy, "reverse_threads", reverse_threads)
        yield select_device("cuda")
