import sys
import threading

import numpy as np
import pytest

from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU, select_device
from gpudcis.kernels.launch import configure_pixel_threads
from gpudcis.kernels.lbp import compute_lbp
from gpudcis.kernels.smoothing import blur_plane, halve_resolution
from gpudcis.utils.thread_pool import ThreadPool
from tests.kernels.images import generate_noise

PLANE = generate_noise(40, 50)


def test_select_device_without_cupy_falls_back_or_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert select_device("auto") is CPU
    with pytest.raises(InputError, match=r"no usable GPU.*--device cpu"):
        select_device("cuda")


def test_launch_copies_strided_input(gpu):
    actual = halve_resolution(gpu, gpu.xp.asarray(PLANE)[::2, 3:])
    assert np.array_equal(gpu.to_host(actual), halve_resolution(CPU, PLANE[::2, 3:]))


def test_launch_rejects_arguments_that_mismatch_signature(gpu):
    plane, output = gpu.xp.asarray(PLANE), gpu.xp.empty((20, 25), np.uint8)
    for arguments, message in (
        ((PLANE, 40, 50, output), "planes must be a device array"),
        ((plane.astype(np.int32), 40, 50, output), "planes must be a device array of uint8"),
        ((plane, 40, 50, plane[::2, ::2]), "output must be contiguous"),
        ((plane, 40, 50), "shorter"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            gpu.launch("smoothing.halve_resolution", *configure_pixel_threads(20, 25), *arguments)


def test_upload_constant_caches_by_content(gpu):
    table = np.arange(6, dtype=np.int32)
    assert gpu.upload_constant(table) is gpu.upload_constant(table.copy())
    for other in (table.reshape(2, 3), table.view(np.float32), table[::-1]):
        np.testing.assert_array_equal(gpu.to_host(gpu.upload_constant(other)), other, strict=True)


def test_worker_streams_are_exclusive_and_reused(gpu):
    barrier, shared = threading.Barrier(3, timeout=60), gpu.xp.asarray(PLANE)

    def blur_on_stream(sigma):
        barrier.wait()
        return gpu.xp.cuda.get_current_stream(), blur_plane(gpu, shared, sigma)

    rounds = [list(ThreadPool(3, gpu.use_worker_stream).map(blur_on_stream, (0.7, 0.7, 0.9))) for _ in range(2)]
    first, second = ({id(stream) for stream, _ in results} for results in rounds)
    assert len(first) == 3
    assert first == second
    assert np.array_equal(gpu.to_host(rounds[1][1][1]), blur_plane(CPU, PLANE, 0.7))


def test_stream_error_propagates_to_caller(emulated_gpu, monkeypatch):
    """CUDA reports a kernel error only at the next synchronisation."""

    def raise_cuda_error(_):
        raise RuntimeError("cudaErrorIllegalAddress")

    planes = emulated_gpu.xp.asarray(PLANE[None])
    monkeypatch.setattr(emulated_gpu.xp.cuda.Stream, "synchronize", raise_cuda_error)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        list(
            ThreadPool(2, emulated_gpu.use_worker_stream).map(
                lambda radius: compute_lbp(emulated_gpu, planes, radius), (1, 2)
            )
        )
