import pytest

from gpudcis.kernels.device import select_device
from tests.cuda.emulated import emulate_gpu


def _provide_device(mode):
    if mode != "gpu":
        with emulate_gpu(reverse_threads=mode == "emulated-in-reverse") as device:
            yield device
    elif select_device("auto").cuda:
        yield select_device("cuda")
    else:
        pytest.skip("needs a GPU")


_REAL_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["emulated", _REAL_GPU])
def gpu(request):
    yield from _provide_device(request.param)


@pytest.fixture(params=["emulated", "emulated-in-reverse", _REAL_GPU])
def gpu_in_each_thread_order(request):
    """Like `gpu`, and also with the emulated threads and blocks scheduled in reverse."""
    yield from _provide_device(request.param)


@pytest.fixture
def emulated_gpu():
    yield from _provide_device("emulated")
