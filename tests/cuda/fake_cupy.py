"""A fake `cupy` module on NumPy that rejects what CuPy rejects.

It covers little more than the package uses. Add a missing function here, with CuPy's parameter names.
"""

import operator
from types import SimpleNamespace

import numpy as np

from gpudcis.kernels.launch import parse_signatures
from tests.cuda.host_kernels import run_kernel
from tests.cuda.streams import MemoryState, Stream, get_current_stream, record_operation

__version__ = "emulated"
GUARD_BYTES, POISON_BYTE = 64, 0xA5
reverse_threads = False


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, memory=None):
        self._values, self._memory = values, memory or MemoryState()

    shape, dtype, size, ndim, nbytes, flags = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "dtype", "size", "ndim", "nbytes", "flags")
    )

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion of a device array to a NumPy array is not allowed")

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(asnumpy(self))

    def __getitem__(self, key):
        key, is_view = _convert_index(key)
        return self._create_view(self._values[key]) if is_view else _wrap_result(_unwrap(self)[key])

    def __setitem__(self, key, value):
        record_operation("array operations")
        self._memory.check_access(write=True)
        self._values[_convert_index(key)[0]] = _unwrap(value)

    def _create_view(self, values):
        return ndarray(values, self._memory) if np.may_share_memory(values, self._values) else _wrap_result(values)

    def reshape(self, *shape):
        return self._create_view(self._values.reshape(*shape))

    def transpose(self, *axes):
        return self._create_view(self._values.transpose(*axes))

    def ravel(self):
        return self._create_view(self._values.ravel())

    def astype(self, dtype, *, copy=True):
        return _wrap_result(_unwrap(self).astype(dtype)) if copy or dtype != self.dtype else self

    def set(self, arr):
        record_operation("uploads")
        record_operation("bytes uploaded", arr.nbytes)
        self._memory.check_access(write=True)
        np.copyto(self._values, arr, casting="no")

    def copy(self):
        return _wrap_result(_unwrap(self))

    def take(self, indices, axis=None):
        return _wrap_result(_unwrap(self).take(_unwrap(indices), axis))

    def repeat(self, repeats, axis=None):
        return _wrap_result(_unwrap(self).repeat(operator.index(repeats), axis))

    def max(self, axis=None):
        return _wrap_result(_unwrap(self).max(axis))

    def any(self, axis=None):
        return _wrap_result(_unwrap(self).any(axis))

    def argmax(self, axis=None):
        return _wrap_result(_unwrap(self).argmax(axis))


def _unwrap(value):
    """Return the NumPy value of an operand. Like CuPy, reject NumPy arrays, lists and enumerations."""
    if isinstance(value, ndarray):
        value._memory.check_access()
        return value._values
    if type(value) in (bool, int, float) or isinstance(value, np.number | np.bool_):
        return value
    raise TypeError(f"unsupported operand of type {type(value).__name__}")


def _convert_index(key):
    """Return the NumPy key and whether it gives a view. CuPy uploads host indices, and synchronises for a mask."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = [asarray(part) if isinstance(part, list | np.ndarray) else part for part in parts]
    arrays = [part for part in parts if isinstance(part, ndarray)]
    if any(part.dtype == bool for part in arrays):
        get_current_stream().synchronize()
    suffix = () if any(part is ... for part in parts) else (...,)
    return (*(_unwrap(part) if isinstance(part, ndarray) else part for part in parts), *suffix), not arrays


def _allocate(shape, dtype):
    """Return poisoned memory between guard bytes, to detect uninitialised reads and out-of-bounds writes."""
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, np.full(size + 2 * GUARD_BYTES, POISON_BYTE, np.uint8), GUARD_BYTES)


def _copy_to_device(values):
    array = empty(np.shape(values), values.dtype)
    array._values[...] = values
    return array


def _wrap_result(values):
    record_operation("array operations")
    return _copy_to_device(values)


def _wrap_elementwise(function):
    return lambda *operands: _wrap_result(function(*map(_unwrap, operands)))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "rshift"):
    _function = _wrap_elementwise(getattr(operator, f"__{_name}__"))
    setattr(ndarray, f"__{_name}__", _function)
    setattr(ndarray, f"__r{_name}__", lambda self, other, function=_function: function(other, self))
for _name in ("lt", "le", "eq", "ne", "ge", "gt", "invert", "neg"):
    setattr(ndarray, f"__{_name}__", _wrap_elementwise(getattr(operator, f"__{_name}__")))

exp, sqrt, square, where, maximum = map(_wrap_elementwise, (np.exp, np.sqrt, np.square, np.where, np.maximum))


def empty(shape, dtype=float):
    return ndarray(_allocate(shape, dtype))


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def full(shape, fill_value, dtype=None):
    return _wrap_result(np.full(shape, _unwrap(fill_value), dtype))


def arange(start, stop=None, step=1, dtype=None):
    return _wrap_result(np.arange(start, stop, step, dtype))


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, copy=False)
    values = np.asarray(a, dtype)
    record_operation("uploads")
    record_operation("bytes uploaded", values.nbytes)
    # CuPy keeps Fortran order.
    return _copy_to_device(values.T).transpose() if np.isfortran(values) else _copy_to_device(values)


def asnumpy(a):
    values = _unwrap(a).copy()
    record_operation("bytes downloaded", values.nbytes)
    get_current_stream().synchronize()
    return values


def ascontiguousarray(a, dtype=None):
    return a if _unwrap(a).flags.c_contiguous and dtype in (None, a.dtype) else a.astype(dtype or a.dtype)


def flatnonzero(a):
    get_current_stream().synchronize()
    return _wrap_result(np.flatnonzero(_unwrap(a)))


def nonzero(a):
    get_current_stream().synchronize()
    return tuple(map(_wrap_result, np.nonzero(_unwrap(a))))


def concatenate(tup, axis=0):
    return _wrap_result(np.concatenate([*map(_unwrap, tup)], axis))


def take_along_axis(a, indices, axis):
    return _wrap_result(np.take_along_axis(_unwrap(a), _unwrap(indices), axis))


def pad(array, pad_width, mode="constant"):
    return _wrap_result(np.pad(_unwrap(array), pad_width, mode))


def rot90(a, k=1):
    return a._create_view(np.rot90(a._values, k))


class RawModule:
    def __init__(self, *, code, options):
        self._code = code

    def get_function(self, name):
        def launch(grid, block, arguments):
            record_operation("kernel launches")
            arrays = []
            for parameter, argument in zip(parse_signatures(self._code)[name], arguments, strict=True):
                if parameter.is_array:
                    argument._memory.check_access(write=parameter.is_writable)
                    arrays.append(argument._values)
            run_kernel(self._code, name, grid, block, [*map(_unwrap, arguments)], reverse_threads)
            if not all(map(_are_guards_intact, arrays)):
                raise RuntimeError(f"{name} wrote outside an array")

        return launch


def _are_guards_intact(values):
    while values.base is not None:
        values = values.base
    return (values[:GUARD_BYTES] == POISON_BYTE).all() and (values[-GUARD_BYTES:] == POISON_BYTE).all()


cuda = SimpleNamespace(
    Stream=Stream,
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"emulated", "totalGlobalMem": 2**33, "major": 9, "minor": 0},
        driverGetVersion=lambda: 13000,
    ),
)
