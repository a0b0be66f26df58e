"""The tissue network as a PyTorch module, and its quantization.

The network is equivariant to quarter turns (Cohen and Welling, 2016). A layer's first channels come in groups of four
that a turn permutes cyclically; a turn leaves its other channels unchanged. Parameters are projected onto that symmetry
after each step, so inference needs only plain convolutions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from gpudcis.kernels.convolution import INPUT_GROUP_SIZE, MAX_ACTIVATION, OUTPUT_GROUP_SIZE, ConvolutionLayer
from gpudcis.models.network import LOGIT_STEP, NetworkClass, TissueNetwork

INPUT_SCALE = 1 / 64
"""From normalised densities to the module's input."""
ACTIVATION_QUANTILE = 0.9999
"""Of each channel on the calibration crops; larger activations are clipped."""


class LayerShape(NamedTuple):
    channel_count: int
    oriented_group_count: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1


LAYER_SHAPES = (
    LayerShape(16, 2, 4, stride=2),
    LayerShape(32, 5, 2, stride=2),
    LayerShape(48, 7, 4, stride=2),
    LayerShape(48, 7, 3),
    LayerShape(96, 8, 1),
    LayerShape(80, 8, 2, stride=2),
    LayerShape(80, 10, 3),
    LayerShape(80, 10, 3, dilation=2),
    LayerShape(64, 8, 3),
    LayerShape(64, 0, 3),
)
"""The receptive field is about 200 pixels wide."""
LOCAL_LAYER_COUNT = 6
"""These first layers see about 40 pixels, which is a few nuclei."""


def _get_turn_permutation(shape: LayerShape) -> np.ndarray:
    indices, count = np.arange(shape.channel_count), 4 * shape.oriented_group_count
    indices[:count] = np.roll(indices[:count].reshape(-1, 4), 1, axis=1).ravel()
    return indices


def _compute_orbits(shape: tuple[int, ...], turn: Callable[[np.ndarray], np.ndarray]) -> torch.Tensor:
    """Return [4, size] flat indices: for each element of an array of `shape`, those that the turns map to it."""
    orbit = [np.arange(np.prod(shape)).reshape(shape)]
    for _ in range(3):
        orbit.append(turn(orbit[-1]))
    return torch.tensor(np.reshape(orbit, (4, -1)))


class EquivariantLayer(nn.Module):
    """A convolution, batch normalisation and ReLU. `weight` is a matrix with a row per output channel."""

    weight_orbits: torch.Tensor
    channel_orbits: torch.Tensor

    def __init__(self, previous: LayerShape, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape
        self.weight_shape = shape.channel_count, previous.channel_count, shape.kernel_size, shape.kernel_size
        inputs, outputs = _get_turn_permutation(previous), _get_turn_permutation(shape)
        weight_orbits = _compute_orbits(self.weight_shape, lambda each: np.rot90(each, 1, (2, 3))[outputs][:, inputs])
        self.register_buffer("weight_orbits", weight_orbits, persistent=False)
        self.register_buffer("channel_orbits", _compute_orbits(outputs.shape, outputs.__getitem__), persistent=False)
        weight = torch.randn(self.weight_shape).flatten(1)
        self.weight = nn.Parameter(self.symmetrize_matrix(weight * 2 / weight.shape[1] ** 0.5))
        self.norm = nn.BatchNorm2d(shape.channel_count, momentum=0.03)

    def symmetrize_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return the nearest equivariant matrix to `matrix`, which has the shape of `weight`."""
        return matrix.ravel()[self.weight_orbits].mean(0).reshape(matrix.shape)

    @torch.no_grad()
    def symmetrize_parameters(self) -> None:
        """Project the weights and the normalisation onto the symmetry."""
        self.weight.copy_(self.symmetrize_matrix(self.weight))
        for values in self.norm.state_dict().values():
            if values.ndim:
                values.copy_(values[self.channel_orbits].mean(0))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        _, _, kernel_size, stride, dilation = self.shape
        weight = self.weight.reshape(self.weight_shape).contiguous(memory_format=torch.channels_last)
        sums = functional.conv2d(inputs, weight, None, stride, dilation * (kernel_size - stride) // 2, dilation)
        return functional.relu_(self.norm(sums))


class NetworkModule(nn.Module):
    """From uint8 normalised densities [N, H, W, 3] to two sets of logits [N, classes, H / 16, W / 16].

    The second set comes from the local layers alone. It is only for training, where it makes them learn cytology.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = list(map(EquivariantLayer, (LayerShape(3, 0, 1), *LAYER_SHAPES), LAYER_SHAPES))
        self.body = nn.Sequential(*self.layers)
        self.head = nn.Conv2d(LAYER_SHAPES[-1].channel_count, len(NetworkClass), 1)
        self.local_head = nn.Conv2d(LAYER_SHAPES[LOCAL_LAYER_COUNT - 1].channel_count, len(NetworkClass), 1)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        local = self.body[:LOCAL_LAYER_COUNT](_scale_images(images))
        return self.head(self.body[LOCAL_LAYER_COUNT:](local)), self.local_head(local)

    @torch.no_grad()
    def quantize(self, images: torch.Tensor) -> TissueNetwork:
        """Return the integer network, with activation ranges calibrated on `images`."""
        self.eval()
        activations, input_steps, layers = _scale_images(images), np.full(3, 2 * INPUT_SCALE), []
        for layer in self.layers:
            activations, norm = layer(activations), layer.norm.state_dict()
            peaks = np.quantile(activations.cpu().numpy(), ACTIVATION_QUANTILE, axis=(0, 2, 3))
            steps = np.maximum(peaks[layer.channel_orbits.cpu().numpy()].max(axis=0), 1e-3) / MAX_ACTIVATION
            gains = norm["weight"] / torch.sqrt(norm["running_var"] + layer.norm.eps)
            weights = (layer.weight * gains[:, None]).reshape(layer.weight_shape)
            biases = norm["bias"] - gains * norm["running_mean"]
            layers.append(_quantize_layer(weights, biases, input_steps, steps, layer.shape))
            input_steps = steps
        head, steps = self.head.state_dict(), np.full(len(NetworkClass), LOGIT_STEP)
        biases = head["bias"] + LOGIT_STEP * MAX_ACTIVATION / 2
        layers.append(_quantize_layer(head["weight"], biases, input_steps, steps, LayerShape(len(steps), 0, 1)))
        return TissueNetwork(tuple(layers))


def _scale_images(images: torch.Tensor) -> torch.Tensor:
    return images.float().mul_(INPUT_SCALE).permute(0, 3, 1, 2)


def _quantize_layer(
    weights: torch.Tensor, biases: torch.Tensor, input_steps: np.ndarray, output_steps: np.ndarray, shape: LayerShape
) -> ConvolutionLayer:
    """The steps are the real values of one unit of each input and output channel."""
    scaled = weights.permute(0, 2, 3, 1).cpu().numpy() * input_steps
    weight_steps = np.maximum(np.abs(scaled).max(axis=(1, 2, 3)), 1e-12) / 127
    output_padding = (0, -len(scaled) % OUTPUT_GROUP_SIZE)
    integers = np.rint(scaled / weight_steps[:, None, None, None]).astype(np.int8)
    integers = np.pad(integers, (output_padding, (0, 0), (0, 0), (0, -len(input_steps) % INPUT_GROUP_SIZE)))
    scales, offsets = weight_steps / output_steps, biases.cpu().numpy() / output_steps + 0.5
    scales, offsets = (np.pad(values, output_padding).astype(np.float32) for values in (scales, offsets))
    return ConvolutionLayer(np.ascontiguousarray(integers), scales, offsets, shape.stride, shape.dilation)
