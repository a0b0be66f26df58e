"""Quantized convolution against SciPy."""

import numpy as np
import pytest
from scipy import signal, special

from gpudcis.kernels.convolution import (
    MAX_ACTIVATION,
    ConvolutionLayer,
    apply_convolution,
    compute_softmax,
    quantize_rgb,
)
from gpudcis.kernels.device import CPU

for_each_layer = pytest.mark.parametrize(
    ("input_count", "output_count", "kernel_size", "stride", "dilation"),
    [(4, 16, 4, 2, 1), (16, 32, 2, 2, 1), (32, 16, 3, 1, 1), (16, 48, 3, 1, 2), (16, 16, 1, 1, 1)],
)
EXPONENTIALS = np.rint(65536 * np.exp(-0.1 * np.arange(128))).astype(np.int32)
IMAGE_SHAPES = ((1, 1), (7, 13), (10, 36))


def generate_layer(input_count, output_count, kernel_size, stride, dilation):
    random = np.random.default_rng(0)
    weights = random.integers(-127, 128, (output_count, kernel_size, kernel_size, input_count), np.int8)
    scales = random.uniform(0.002, 0.02, output_count) / np.sqrt(weights[0].size)
    offsets = random.uniform(0, MAX_ACTIVATION, output_count)
    return ConvolutionLayer(weights, scales.astype(np.float32), offsets.astype(np.float32), stride, dilation)


def generate_activations(shape, channel_count):
    return np.random.default_rng(1).integers(0, MAX_ACTIVATION + 1, (*shape, channel_count), np.uint8)


@for_each_layer
def test_convolution_matches_scipy(input_count, output_count, kernel_size, stride, dilation):
    layer = generate_layer(input_count, output_count, kernel_size, stride, dilation)
    span = (kernel_size - 1) * dilation + 1
    filters = np.zeros((output_count, span, span, input_count), int)
    filters[:, ::dilation, ::dilation] = layer.weights
    for shape in IMAGE_SHAPES:
        activations = generate_activations(shape, input_count)
        padding = [(layer.padding, layer.padding + -side % stride) for side in shape]
        padded = np.pad(activations.astype(int), [*padding, (0, 0)])
        sums = np.concatenate([signal.correlate(padded, each, "valid", "direct") for each in filters], axis=2)
        expected = sums[::stride, ::stride].astype(np.float32) * layer.scales + layer.offsets
        np.testing.assert_array_equal(
            apply_convolution(CPU, activations, layer), expected.clip(0, MAX_ACTIVATION).astype(np.uint8), strict=True
        )


def test_softmax_matches_scipy():
    logits = generate_activations((9, 37), 16)
    expected = 255 * special.softmax(0.1 * logits[..., :12], axis=2).transpose(2, 0, 1)
    np.testing.assert_allclose(compute_softmax(CPU, logits, 12, EXPONENTIALS), expected, atol=0.52)


def test_quantize_rgb_applies_each_channel_table():
    random = np.random.default_rng(0)
    rgb, table = random.integers(0, 256, (5, 9, 3), np.uint8)[:, 1:], random.integers(0, 128, (3, 256), np.uint8)
    actual = quantize_rgb(CPU, rgb, table)
    np.testing.assert_array_equal(actual[..., :3], table[np.arange(3), rgb])
    assert not actual[..., 3].any()
