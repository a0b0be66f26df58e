import pytest

from gpudcis.kernels.launch import KERNEL_DIRECTORY, parse_signatures, read_kernel_source
from tests.cuda import nvrtc

needs_nvrtc = pytest.mark.skipif(nvrtc.load_library() is None, reason="needs the NVRTC wheel of the dev extra")


@needs_nvrtc
@pytest.mark.parametrize("file", nvrtc.KERNEL_FILES)
def test_kernel_compiles_for_sm_90_without_spills(file):
    kernels = nvrtc.measure_resources(file)
    assert kernels.keys() == parse_signatures(read_kernel_source(file)).keys()
    for name, resources in kernels.items():
        assert 0 < resources.registers <= 128, name
        assert resources.stack_bytes == 0, name


@needs_nvrtc
def test_compile_error_is_raised():
    with pytest.raises(RuntimeError, match="cmath"):
        nvrtc.compile_source("#include <cmath>", "-arch=compute_90")


def test_every_cpu_kernel_module_has_cuda_source():
    modules = {
        path.stem for path in KERNEL_DIRECTORY.glob("*.py") if "@compile_cpu_kernel" in path.read_text(encoding="utf-8")
    }
    assert modules
    assert modules - set(nvrtc.KERNEL_FILES) == {"components"}  # Only the duct stage, on the host, uses it.
