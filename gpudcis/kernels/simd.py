"""Fixed-width vectors for the Numba CPU kernels.

Numba widens integer arithmetic to 64 bits and vectorises only the simplest loops. These types map directly to LLVM
vectors, which compile to whatever SIMD instructions the processor has. Arithmetic keeps the element type and wraps;
a scalar operand is converted to it and broadcast. Indices are flat offsets into C-contiguous arrays.
"""

import operator
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

_INT32 = ir.IntType(32)
_ARITHMETIC = {  # The instructions for floating-point, signed and unsigned elements.
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}

_define: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


def pad_edges(plane: np.ndarray, margin: int) -> np.ndarray:
    """Replicate the edges of `plane` by `margin` pixels, and by 32 more on the right so that `load` stays inside."""
    return cv2.copyMakeBorder(plane, margin, margin, margin, margin + 32, cv2.BORDER_REPLICATE)


class Vector(types.Type):
    """The Numba type of `lane_count` elements of `dtype`. Comparisons give vectors of booleans."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lane_count))


@_define
def broadcast(_: Any, value: Any, lane_count: Any) -> Any:
    """Return `lane_count` copies of the scalar `value`."""
    vector = Vector(types.unliteral(value), lane_count.literal_value)
    return vector(value, lane_count), lambda context, builder, _, args: _coerce(
        context, builder, args[0], value, vector
    )


@_define
def get_item(_: Any, array: Any, index: Any) -> Any:
    """Return the element at the flat `index`, without Numba's check for a negative index."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, args, array.dtype))

    return array.dtype(array, types.intp), generate


@_define
def set_item(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the scalar `value` at the flat `index`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_pointer(context, builder, array, args, array.dtype))

    return types.void(array, types.intp, array.dtype), generate


@_define
def load(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Return `lane_count` elements from `index` on, all of which must lie inside `array`."""
    vector = Vector(array.dtype, lane_count.literal_value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, args, vector), align=1)

    return vector(array, types.intp, lane_count), generate


@_define
def load_partial(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """As `load`, for an `index` inside `array`; lanes past the end of `array` are unspecified."""
    vector = Vector(array.dtype, lane_count.literal_value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = _get_pointer(context, builder, array, args, vector)
        count = builder.sub(context.make_array(array)(context, builder, args[0]).nitems, args[1])
        spill, before = cgutils.alloca_once(builder, pointer.type.pointee), builder.block
        with builder.if_then(builder.icmp_signed("<", count, count.type(vector.lane_count)), likely=False):
            cgutils.raw_memcpy(builder, spill, pointer, count, array.dtype.bitwidth // 8)
            copied = builder.block
        source = builder.phi(pointer.type)
        source.add_incoming(pointer, before)
        source.add_incoming(spill, copied)
        return builder.load(source, align=1)

    return vector(array, types.intp, lane_count), generate


@_define
def store(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes of `vector`, or all if it has fewer, converted to the type of `array`."""
    stored = Vector(array.dtype, vector.lane_count)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = _get_pointer(context, builder, array, args, stored)
        value = _coerce(context, builder, args[2], vector, stored)
        is_partial = builder.icmp_signed("<", args[3], args[3].type(vector.lane_count))
        with builder.if_else(is_partial, likely=False) as (partial, complete):
            with partial:
                spill = cgutils.alloca_once_value(builder, value)
                cgutils.raw_memcpy(builder, pointer, spill, args[3], array.dtype.bitwidth // 8)
            with complete:
                builder.store(value, pointer, align=1)

    return types.void(array, types.intp, vector, types.intp), generate


@_define
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane to the NumPy scalar type `dtype`, as a C cast does."""
    target = Vector(dtype.instance_type, vector.lane_count)
    return target(vector, dtype), lambda context, builder, _, args: _coerce(context, builder, args[0], vector, target)


@_define
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `condition` holds, else `if_false`. One of the two may be a scalar."""
    vector = if_true if isinstance(if_true, Vector) else if_false

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = _coerce(context, builder, args[1], if_true, vector)
        return builder.select(args[0], first, _coerce(context, builder, args[2], if_false, vector))

    return vector(condition, if_true, if_false), generate


@_define
def compute_square_root(_: Any, vector: Any) -> Any:
    """Return the correctly rounded square root of each float32 lane."""
    return vector(vector), lambda _, builder, __, args: _call(
        builder, f"sqrt.v{vector.lane_count}f32", args[0].type, *args
    )


@_define
def multiply_add(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return float32 `vector * factor + addend`. It may or may not be fused, so use it only where it is exact."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        operands = (
            _coerce(context, builder, *pair, vector) for pair in zip(args, (vector, factor, addend), strict=True)
        )
        return _call(builder, f"fmuladd.v{vector.lane_count}f32", args[0].type, *operands)

    return vector(vector, factor, addend), generate


@_define
def count_true(_: Any, condition: Any) -> Any:
    """Return the number of true lanes, of at most 64."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.ctpop(builder.zext(builder.bitcast(args[0], ir.IntType(condition.lane_count)), ir.IntType(64)))

    return types.int64(condition), generate


def _define_reduction(signed_name: str, unsigned_name: str) -> Any:
    def reduce_lanes(_: Any, vector: Any) -> Any:
        name = signed_name if vector.dtype.signed else unsigned_name
        name = f"vector.reduce.{name}.v{vector.lane_count}i{vector.dtype.bitwidth}"
        return vector.dtype(vector), lambda _, builder, __, args: _call(builder, name, args[0].type.element, *args)

    return _define(reduce_lanes)


reduce_sum, reduce_min, reduce_max = map(_define_reduction, ("add", "smin", "smax"), ("add", "umin", "umax"))
"""The sum, minimum and maximum of the lanes of an integer vector, in its element type."""


def _get_pointer(context: Any, builder: Any, array: Any, args: Any, pointee: Any) -> Any:
    if array.layout != "C":
        raise TypeError(f"vector access needs a C-contiguous array, not {array}")
    element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(element, context.get_value_type(pointee).as_pointer())


def _call(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), operands)


def _get_kind(dtype: Any) -> int:
    """Return 0 for a floating-point type, 1 for a signed and 2 for an unsigned or boolean one."""
    return 0 if isinstance(dtype, types.Float) else 1 if getattr(dtype, "signed", False) else 2


def _coerce(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    target_type = context.get_value_type(target)
    if not isinstance(source, Vector):
        first = builder.insert_element(target_type(None), context.cast(builder, value, source, target.dtype), _INT32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT32, target.lane_count)(None))
    if value.type == target_type:
        return value
    source_kind, target_kind = _get_kind(source.dtype), _get_kind(target.dtype)
    if target_kind == 0:
        return (builder.sitofp if source_kind == 1 else builder.uitofp)(value, target_type)
    if source_kind == 0:
        return builder.fptosi(value, target_type)
    if value.type.element.width > target_type.element.width:
        return builder.trunc(value, target_type)
    return (builder.sext if source_kind == 1 else builder.zext)(value, target_type)


def _compare(builder: Any, kind: int, symbol: str, left: Any, right: Any) -> Any:
    return (builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)[kind](symbol, left, right)


def _register_binary(function: Callable[..., Any], emit: Callable[[Any, int, Any, Any], Any]) -> None:
    """Make `function` accept two vectors of one type, or a vector and a scalar."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, args: Any, _: Any) -> Any:
            vectors = {each for each in args if isinstance(each, Vector)}
            if len(args) != 2 or len(vectors) != 1:
                return None
            vector = vectors.pop()
            return (Vector(types.boolean, vector.lane_count) if function in _COMPARISONS else vector)(*args)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = next(each for each in signature.args if isinstance(each, Vector))
        left, right = (_coerce(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True))
        return emit(builder, _get_kind(vector.dtype), left, right)

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(generate)


for _name, _instructions in _ARITHMETIC.items():
    for _prefix in ("", "i"):
        _register_binary(
            getattr(operator, f"__{_prefix}{_name}__"),
            lambda builder, kind, *operands, names=_instructions: getattr(builder, names[kind])(*operands),
        )
for _function, _symbol in _COMPARISONS.items():
    _register_binary(_function, lambda builder, kind, *pair, symbol=_symbol: _compare(builder, kind, symbol, *pair))
_register_binary(min, lambda builder, kind, *pair: builder.select(_compare(builder, kind, "<", *pair), *pair))
_register_binary(max, lambda builder, kind, *pair: builder.select(_compare(builder, kind, ">", *pair), *pair))
