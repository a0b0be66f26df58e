"""The tissue network: a small quantized convolutional network that classifies each 16 µm cell from its surroundings."""

import io
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Self

import numpy as np

from gpudcis.kernels.convolution import ConvolutionLayer, apply_convolution, compute_softmax, quantize_rgb
from gpudcis.kernels.device import Array, Device

NETWORK_STRIDE = 16
"""Middle-scale pixels along one output cell."""
LOGIT_STEP = 0.2
"""The difference between two logits whose quantized values differ by 1."""
_EXPONENTIALS = np.rint(65536 * np.exp(-LOGIT_STEP * np.arange(128))).astype(np.int32)


class NetworkClass(IntEnum):
    """The network's output channels. `STROMA` includes fat and glass, and `NECROSIS` is any content of a lumen."""

    STROMA = 0
    LYMPHOCYTES = 1
    BLOOD = 2
    VESSEL = 3
    CALCIFICATION = 4
    DEBRIS = 5
    CAUTERY = 6
    FOLD = 7
    BENIGN = 8
    DCIS = 9
    INVASIVE = 10
    NECROSIS = 11


ARTIFACT_CLASSES = [NetworkClass[name] for name in ("BLOOD", "VESSEL", "DEBRIS", "CAUTERY", "FOLD")]


@dataclass(frozen=True)
class TissueNetwork:
    """A chain of convolution layers whose last one gives the quantized logits of the `NetworkClass` values."""

    layers: tuple[ConvolutionLayer, ...]

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Read the output of `to_bytes`."""
        arrays, layers = dict(np.load(io.BytesIO(content))), []
        for index in range(len(arrays) // len(fields(ConvolutionLayer))):
            weights, scales, offsets, stride, dilation = (
                arrays[f"{field.name}_{index}"] for field in fields(ConvolutionLayer)
            )
            layers.append(ConvolutionLayer(weights, scales, offsets, int(stride), int(dilation)))
        return cls(tuple(layers))

    def to_bytes(self) -> bytes:
        """Return the layers as an `.npz` file."""
        arrays = {
            f"{field.name}_{index}": getattr(layer, field.name)
            for index, layer in enumerate(self.layers)
            for field in fields(layer)
        }
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    def predict_probabilities(self, device: Device, rgb: Array, density_table: np.ndarray) -> Array:
        """Return uint8 [classes, ceil(H / 16), ceil(W / 16)] probabilities, out of 255, for `rgb` [H, W, 3].

        `density_table` is uint8 [3, 256]: the normalised optical density of each value of each channel.
        """
        activations = quantize_rgb(device, rgb, device.upload_constant(density_table >> 1))
        for layer in self.layers:
            activations = apply_convolution(device, activations, layer)
        return compute_softmax(device, activations, len(NetworkClass), device.upload_constant(_EXPONENTIALS))
