"""The emulator detects each class of error that the other tests rely on it to detect."""

import inspect

import numpy as np
import pytest

from tests.cuda import fake_cupy as xp
from tests.cuda.host_kernels import run_kernel

FAULTY_SOURCE = """
extern "C" __global__ void no_barrier(int* out) {
    __shared__ int first;
    if (threadIdx.x == 0) first = 7;
    out[threadIdx.x] = first;
}
extern "C" __global__ void half_barrier(int* out) {
    if (threadIdx.x % 2) __syncthreads();
}
extern "C" __global__ void overrun(int* out) { out[threadIdx.x + 1] = 0; }
"""


def test_missing_barrier_makes_result_depend_on_thread_order():
    forward, backward = np.zeros((2, 64), np.int32)
    run_kernel(FAULTY_SOURCE, "no_barrier", (1,), (64,), [forward])
    run_kernel(FAULTY_SOURCE, "no_barrier", (1,), (64,), [backward], reverse=True)
    assert (forward == 7).all()
    assert (backward[1:] != 7).all()


@pytest.mark.parametrize(("name", "message"), [("half_barrier", "only some threads"), ("overrun", "outside an array")])
def test_kernel_errors_are_raised(name, message):
    with pytest.raises(RuntimeError, match=message):
        xp.RawModule(code=FAULTY_SOURCE, options=()).get_function(name)((1,), (64,), [xp.empty(64, np.int32)])


def test_mixing_host_and_device_arrays_raises():
    host, device = np.arange(3), xp.arange(3)
    for invalid_operation in (
        lambda: host + device,
        lambda: device * host,
        lambda: device == [0, 1, 2],
        lambda: np.sqrt(device),
        lambda: np.asarray(device),
        lambda: np.concatenate([host, device]),
        lambda: xp.concatenate([host, device]),
        lambda: host[device],
    ):
        with pytest.raises(TypeError):
            invalid_operation()


def test_unsynchronised_cross_stream_read_raises():
    with xp.cuda.Stream() as first:
        array = xp.arange(3)
    with xp.cuda.Stream():
        with pytest.raises(RuntimeError, match="race"):
            array[1:] + 1
        first.synchronize()
        assert xp.asnumpy(array + 1).tolist() == [1, 2, 3]


def test_fake_cupy_is_subset_of_cupy():
    cupy = pytest.importorskip("cupy")
    for fake_namespace, real_namespace in (
        (xp, cupy),
        (xp.ndarray, cupy.ndarray),
        (xp.cuda, cupy.cuda),
        (xp.cuda.runtime, cupy.cuda.runtime),
    ):
        for name, member in vars(fake_namespace).items():
            if (
                name.startswith("_")
                or not callable(member)
                or (fake_namespace is xp and member.__module__ != xp.__name__)
            ):
                continue
            real = getattr(real_namespace, name)
            if inspect.isfunction(real) and member.__name__ == name:
                parameters = list(inspect.signature(member).parameters)
                assert parameters == list(inspect.signature(real).parameters)[: len(parameters)], name
