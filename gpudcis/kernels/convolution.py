"""Quantized convolution layers. Sums are exact integers, so both devices give the same activations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads, configure_pixel_threads
from gpudcis.utils.geometry import ceil_divide

MAX_ACTIVATION = 127
"""Activations have 7 bits, because CUDA's `__dp4a` needs both operands to be signed bytes."""
INPUT_GROUP_SIZE, OUTPUT_GROUP_SIZE = 4, 16
"""Input and output channel counts are multiples of these."""
_TILE_WIDTH = 4
"""Output pixels per CPU tile: 4 × 16 int32 sums fill eight AVX2 registers."""


@dataclass(frozen=True)
class ConvolutionLayer:
    """A zero-padded convolution whose output is `floor(sum * scales + offsets)`, clipped to 0..MAX_ACTIVATION."""

    weights: np.ndarray
    """int8 [output channels, kernel size, kernel size, input channels]."""
    scales: np.ndarray
    """float32 [output channels]."""
    offsets: np.ndarray
    """float32 [output channels]."""
    stride: int
    dilation: int

    @property
    def padding(self) -> int:
        """Zero pixels on each side, so that the output size is the input size divided by `stride`."""
        return self.dilation * (self.weights.shape[1] - self.stride) // 2

    @cached_property
    def cpu_weights(self) -> np.ndarray:
        """int16 [output groups, input pairs, OUTPUT_GROUP_SIZE, 2]."""
        return self._interleave_weights(2).astype(np.int16)

    @cached_property
    def cuda_weights(self) -> np.ndarray:
        """int32 [output groups, input groups, OUTPUT_GROUP_SIZE, 1], each holding four int8 weights."""
        return self._interleave_weights(INPUT_GROUP_SIZE).view(np.int32)

    def _interleave_weights(self, run_length: int) -> np.ndarray:
        grouped = self.weights.reshape(len(self.weights) // OUTPUT_GROUP_SIZE, OUTPUT_GROUP_SIZE, -1, run_length)
        return np.ascontiguousarray(grouped.transpose(0, 2, 1, 3))


def quantize_rgb(device: Device, rgb: Array, table: Array) -> Array:
    """Return uint8 [H, W, 4]: `rgb` [H, W, 3] mapped through the uint8 `table` [3, 256], and a zero channel."""
    output = device.xp.empty((*rgb.shape[:2], INPUT_GROUP_SIZE), np.uint8)
    pixel_count = output.size // INPUT_GROUP_SIZE
    if device.cuda:
        device.launch("convolution.quantize_rgb", *configure_item_threads(pixel_count), rgb, pixel_count, table, output)
    else:
        _quantize_rgb(np.ascontiguousarray(rgb).reshape(-1, 3), table, output.reshape(-1, INPUT_GROUP_SIZE))
    return output


def apply_convolution(device: Device, activations: Array, layer: ConvolutionLayer) -> Array:
    """Return uint8 [ceil(H / stride), ceil(W / stride), output channels] for contiguous uint8 `activations` [H, W, C].

    The values of `activations` are at most MAX_ACTIVATION.
    """
    height, width = (ceil_divide(side, layer.stride) for side in activations.shape[:2])
    channel_count, kernel_size = layer.weights.shape[:2]
    output = device.xp.empty((height, width, channel_count), np.uint8)
    geometry = kernel_size, layer.stride, layer.dilation, layer.padding
    if device.cuda:
        launch_config = configure_pixel_threads(height, width, channel_count // OUTPUT_GROUP_SIZE)
        tables = map(device.upload_constant, (layer.cuda_weights, layer.scales, layer.offsets))
        device.launch(
            "convolution.apply_convolution", *launch_config, activations, *activations.shape, *tables, *geometry, output
        )
    else:
        _apply_convolution(activations, layer.cpu_weights, layer.scales, layer.offsets, *geometry, output)
    return output


def compute_softmax(device: Device, logits: Array, class_count: int, exponentials: Array) -> Array:
    """Return uint8 [class_count, H, W] probabilities, out of 255, from the first channels of `logits` [H, W, C].

    `exponentials` is int32 [MAX_ACTIVATION + 1]: the relative weight of a logit that is so far below the maximum.
    """
    output = device.xp.empty((class_count, *logits.shape[:2]), np.uint8)
    pixel_count, channel_count = output.size // class_count, logits.shape[2]
    if device.cuda:
        arguments = logits, pixel_count, channel_count, class_count, exponentials, output
        device.launch("convolution.compute_softmax", *configure_item_threads(pixel_count), *arguments)
    else:
        _compute_softmax(logits.reshape(-1, channel_count), exponentials, output.reshape(class_count, -1))
    return output


@compile_cpu_kernel
def _compute_softmax(logits: np.ndarray, exponentials: np.ndarray, output: np.ndarray) -> None:
    for index in range(len(logits)):
        maximum = total = 0
        for channel in range(len(output)):
            maximum = max(maximum, logits[index, channel])
        for channel in range(len(output)):
            total += exponentials[maximum - logits[index, channel]]
        for channel in range(len(output)):
            output[channel, index] = (255 * exponentials[maximum - logits[index, channel]] + total // 2) // total


@compile_cpu_kernel
def _quantize_rgb(rgb: np.ndarray, table: np.ndarray, output: np.ndarray) -> None:
    for index in range(len(rgb)):
        for channel in range(3):
            output[index, channel] = table[channel, rgb[index, channel]]
        output[index, 3] = 0


@intrinsic
def _convolve_tile(typing_context: Any, *argument_types: Any) -> Any:
    """Store `_TILE_WIDTH` pixels × OUTPUT_GROUP_SIZE channels of output; see `_emit_tile` for the arguments.

    Numba does not keep several vector sums in registers, so this inner loop is written in portable LLVM vector
    operations. They compile to `pmaddwd` on x86.
    """
    return types.void(types.StarArgTuple.from_types(argument_types)), _emit_tile


def _emit_tile(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    def get_array(index: int) -> Any:
        return context.make_array(signature.args[0][index])(context, builder, values[index])

    def get_pointer(array: Any, index: ir.Value, value_type: ir.Type) -> ir.Value:
        return builder.bitcast(builder.gep(array.data, [index]), value_type.as_pointer())

    def load_value(array: Any, index: ir.Value, value_type: ir.Type) -> ir.Value:
        return builder.load(get_pointer(array, index, value_type), align=1)

    def select_lanes(vector: ir.Value, lanes: Any) -> ir.Value:
        return builder.shuffle_vector(vector, vector, ir.Constant(sums_type, list(lanes)))

    def multiply_add(first: ir.Value, factor: int, second: ir.Value) -> ir.Value:
        return builder.add(builder.mul(first, first.type(factor)), second)

    values = cgutils.unpack_tuple(builder, arguments[0])
    rows, pair_offsets, weights, scales, offsets, output = map(get_array, range(6))
    row_start, row_step, output_start, output_step, channel = values[6:]
    size, int32 = OUTPUT_GROUP_SIZE, ir.IntType(32)
    sums_type, floats_type, bytes_type = (ir.VectorType(each, size) for each in (int32, ir.FloatType(), ir.IntType(8)))
    pairs_type, products_type = (ir.VectorType(each, 2 * size) for each in (ir.IntType(16), int32))
    sums = [cgutils.alloca_once_value(builder, sums_type(None)) for _ in range(_TILE_WIDTH)]
    weight_start = builder.mul(builder.mul(channel, pair_offsets.nitems), channel.type(2))
    with cgutils.for_range(builder, pair_offsets.nitems) as loop:
        weight_pairs = load_value(weights, multiply_add(loop.index, 2 * size, weight_start), pairs_type)
        start = builder.add(row_start, load_value(pair_offsets, loop.index, channel.type))
        for pixel, total in enumerate(sums):
            pair = load_value(rows, multiply_add(row_step, pixel, start), int32)
            pairs = select_lanes(builder.insert_element(sums_type(None), pair, int32(0)), [0] * size)
            factors = (builder.sext(each, products_type) for each in (builder.bitcast(pairs, pairs_type), weight_pairs))
            products = builder.mul(*factors)
            pair_sums = builder.add(*(select_lanes(products, range(first, 2 * size, 2)) for first in (0, 1)))
            builder.store(builder.add(builder.load(total), pair_sums), total)
    scale, offset = (load_value(array, channel, floats_type) for array in (scales, offsets))
    for pixel, total in enumerate(sums):
        value = builder.fadd(builder.fmul(builder.sitofp(builder.load(total), floats_type), scale), offset)
        for comparison, limit in ((">", 0.0), ("<", float(MAX_ACTIVATION))):
            limits = floats_type([limit] * size)
            value = builder.select(builder.fcmp_ordered(comparison, value, limits), value, limits)
        pointer = get_pointer(output, multiply_add(output_step, pixel, output_start), bytes_type)
        builder.store(builder.trunc(builder.fptosi(value, sums_type), bytes_type), pointer, align=1)


@compile_cpu_kernel
def _apply_convolution(
    activations: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    kernel_size: int,
    stride: int,
    dilation: int,
    padding: int,
    output: np.ndarray,
) -> None:
    height, width, input_count = activations.shape
    output_width, output_count = output.shape[1:]
    # The input rows of one output row, widened to int16, with zero padding and room for a partial last tile.
    rows = np.zeros((kernel_size, (width + _TILE_WIDTH * stride + kernel_size * dilation) * input_count), np.int16)
    line = np.empty((output_width + _TILE_WIDTH) * output_count, np.uint8)
    pair_offsets = np.empty(weights.shape[1], np.int64)
    for pair in range(len(pair_offsets)):
        tap, channel = divmod(2 * pair, input_count)
        pair_offsets[pair] = tap // kernel_size * rows.shape[1] + tap % kernel_size * dilation * input_count + channel
    for y in range(len(output)):
        for row in range(kernel_size):
            source_y, target = y * stride + row * dilation - padding, rows[row, padding * input_count :]
            if 0 <= source_y < height:
                source = activations[source_y].reshape(-1)
                for index in range(len(source)):
                    target[index] = source[index]
            else:
                target[:] = 0
        step = stride * input_count
        for channel in range(0, output_count, OUTPUT_GROUP_SIZE):
            for x in range(0, output_width, _TILE_WIDTH):
                start = x * output_count + channel
                _convolve_tile(
                    rows, pair_offsets, weights, scales, offsets, line, x * step, step, start, output_count, channel
                )
        result = output[y].reshape(-1)
        for index in range(len(result)):
            result[index] = line[index]
