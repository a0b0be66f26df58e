"""Correcting one block of the forests' tissue map with the network's probabilities."""

from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.kernels.device import Device
from gpudcis.models.network import NetworkClass, TissueNetwork
from gpudcis.tissue.superpixels import TissueBlock
from gpudcis.tissue.tissue_map import NETWORK_CELL_PX, Stain, TissueClass
from gpudcis.utils.geometry import Box, ceil_divide, get_cell_box

MIN_DUCT_PROBABILITY = 0.5
"""Epithelium becomes stroma where the network's epithelial classes and lumen contents together are less likely."""
MIN_DCIS_PROBABILITY = 0.35
"""Above this, tissue becomes epithelium whatever the forests say: they miss very dark and very pale tumour cells."""
MIN_ARTIFACT_PROBABILITY = 0.6
SUPERPIXEL_STEP_PX = 3
"""The spacing of the points that stand for added epithelium."""
_DUCT_CLASSES = [NetworkClass.BENIGN, NetworkClass.DCIS, NetworkClass.INVASIVE, NetworkClass.NECROSIS]


class RefinedBlock(NamedTuple):
    class_map: np.ndarray
    epithelium_um: np.ndarray


def predict_block(device: Device, network: TissueNetwork, stain: Stain, block: TissueBlock) -> np.ndarray:
    """Return the host uint8 [classes, rows, columns] probabilities of the network cells that `block.core` overlaps."""
    top, left = (ceil_divide(edge, NETWORK_CELL_PX) for edge in block.box[:2])
    rows, columns = (4 * (-edge % NETWORK_CELL_PX) for edge in block.box[:2])
    probabilities = network.predict_probabilities(device, block.rgb[rows:, columns:], stain.normalised_densities)
    cells = get_cell_box(block.core, NETWORK_CELL_PX)
    return device.to_host(probabilities)[
        :, cells.top - top : cells.bottom - top, cells.left - left : cells.right - left
    ]


def refine_block(
    core: Box, class_map: np.ndarray, epithelium_um: np.ndarray, probabilities: np.ndarray, mpp: float
) -> RefinedBlock:
    """Correct the `class_map` and the points of `core`, given its `probabilities` from `predict_block`."""
    top, left = (edge % NETWORK_CELL_PX for edge in core[:2])
    height, width = core.shape

    def find_pixels_above(plane: np.ndarray, limit: float) -> np.ndarray:
        upsampled = cv2.resize(plane, None, fx=NETWORK_CELL_PX, fy=NETWORK_CELL_PX)
        return upsampled[top : top + height, left : left + width] > round(255 * limit)

    dcis, is_tissue = probabilities[NetworkClass.DCIS], class_map != TissueClass.GLASS.value
    # Folds cross DCIS and calcification lies in it, and neither may cut the duct apart.
    protection = np.where(cv2.GaussianBlur(dcis, (0, 0), 2) > 255 // 2, np.uint8(255), np.uint8(0))
    duct = np.minimum(probabilities[_DUCT_CLASSES].sum(axis=0, dtype=np.int16), 255).astype(np.uint8)
    in_duct = find_pixels_above(duct | protection, MIN_DUCT_PROBABILITY)
    is_epithelium = class_map == TissueClass.EPITHELIUM.value
    is_added = find_pixels_above(dcis, MIN_DCIS_PROBABILITY) & ~is_epithelium
    is_necrosis = find_pixels_above(cv2.add(dcis, probabilities[NetworkClass.NECROSIS]), MIN_DUCT_PROBABILITY)
    refined = class_map.copy()
    refined[is_epithelium & ~in_duct] = TissueClass.STROMA
    refined[is_necrosis & is_tissue & ~is_epithelium] = TissueClass.NECROSIS
    refined[is_added & is_tissue] = TissueClass.EPITHELIUM
    for name in ("CAUTERY", "FOLD"):
        is_artifact = find_pixels_above(probabilities[NetworkClass[name]] & ~protection, MIN_ARTIFACT_PROBABILITY)
        refined[is_artifact & is_tissue] = TissueClass[name]

    x, y = np.clip(epithelium_um / mpp - core[1::-1], 0, (width - 1, height - 1)).astype(int).T
    first_y, first_x = ((SUPERPIXEL_STEP_PX // 2 - edge) % SUPERPIXEL_STEP_PX for edge in core[:2])
    lattice = np.argwhere(is_added[first_y::SUPERPIXEL_STEP_PX, first_x::SUPERPIXEL_STEP_PX])[:, ::-1]
    added_um = (lattice * SUPERPIXEL_STEP_PX + (core.left + first_x + 0.5, core.top + first_y + 0.5)) * mpp
    return RefinedBlock(refined, np.concatenate([epithelium_um[in_duct[y, x]], added_um], dtype=np.float32))
