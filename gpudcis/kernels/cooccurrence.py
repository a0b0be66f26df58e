"""Grey-level co-occurrence matrices per label."""

from collections.abc import Sequence

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads


def compute_cooccurrence(
    device: Device, image: Array, labels: Array, label_count: int, level_count: int, offsets: Sequence[tuple[int, int]]
) -> Array:
    """Count the pixel pairs that share a label, summed over the (dy, dx) `offsets`.

    `image` is uint8 [H, W] with values below `level_count`. `labels` is int32, -1 to skip a pixel, and may be
    downsampled by a power of two. Returns symmetric int32 [label_count, level_count, level_count].
    """
    counts = device.xp.zeros((label_count, level_count, level_count), np.int32)
    shift = (len(image) // len(labels)).bit_length() - 1
    device_offsets = device.upload_constant(np.array(offsets, np.int32))
    if device.cuda:
        arguments = (
            image,
            *image.shape,
            labels,
            labels.shape[1],
            shift,
            device_offsets,
            len(device_offsets),
            level_count,
            counts,
        )
        device.launch("cooccurrence.count_pairs", *configure_pixel_threads(*image.shape), *arguments)
    else:
        _count_pairs(image, labels, shift, device_offsets, counts)
    return counts + counts.transpose(0, 2, 1)


@compile_cpu_kernel
def _count_pairs(image: np.ndarray, labels: np.ndarray, shift: int, offsets: np.ndarray, counts: np.ndarray) -> None:
    height, width = image.shape
    for y in range(height):
        row_labels = labels[y >> shift]
        for dy, dx in offsets:
            if not 0 <= y + dy < height:
                continue
            offset_labels, row_values, offset_values = labels[(y + dy) >> shift], image[y], image[y + dy]
            for column in range(len(row_labels)):
                if row_labels[column] < 0:
                    continue
                pair_counts = counts[row_labels[column]]
                for x in range(max(column << shift, -dx), min((column + 1) << shift, width - dx)):
                    # Unsigned indices skip Numba's negative-index check.
                    if offset_labels[np.uint64((x + dx) >> shift)] == row_labels[column]:
                        pair_counts[row_values[np.uint64(x)], offset_values[np.uint64(x + dx)]] += 1
