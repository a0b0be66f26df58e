"""Superpixels and their features for one block of a slide, at the coarse, middle and fine scales."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.kernels.colour import convert_to_hsd
from gpudcis.kernels.device import CPU, Array, Device
from gpudcis.kernels.slic import SUBPIXEL_SCALE, Superpixels, segment_slic
from gpudcis.kernels.statistics import compute_histograms
from gpudcis.slides.blocks import read_block
from gpudcis.slides.slide import Slide
from gpudcis.tissue.features import (
    FeaturePlanes,
    append_context_features,
    compute_feature_planes,
    compute_local_features,
)
from gpudcis.tissue.overview import Overview
from gpudcis.tissue.stain import compute_background_mask
from gpudcis.tissue.tissue_map import Stain
from gpudcis.utils.geometry import Box, add_halo, crop_to_mask, split_into_blocks, upsample_nearest

BLOCK_PX = 2048
COMPACTNESS = 40
HALO_CELLS = 3


class SuperpixelLayer(NamedTuple):
    """The superpixels of one scale, the labels of those that contain tissue, and a feature row for each label."""

    superpixels: Superpixels
    selected_labels: Array
    features: Array
    parent_rows: Array = None
    """At the fine scale, the row of each superpixel's parent in the middle layer."""


class CoarseImage(NamedTuple):
    """uint8 RGB of `box`, at the tissue map's resolution, on the device."""

    box: Box
    rgb: Array

    def crop_rgb(self, box: Box) -> Array:
        """Return a view of `box`, which lies inside this image."""
        return self.rgb[box.get_slices_within(self.box)]


@dataclass(frozen=True)
class TissueBlock:
    """The pixels of one block. Boxes are in tissue-map pixels."""

    core: Box
    box: Box
    """The core with its halo, which all the arrays cover."""
    rgb: Array
    """uint8 RGB at the middle scale."""
    background_mask: Array
    """uint8, 1 where `rgb` is background."""
    zones: Array
    """int32 at the tissue map's resolution: 0 where the coarse scale found tissue, else -1."""


class SuperpixelExtractor:
    """Reads blocks of `slide` and extracts their superpixel features, for both training and inference."""

    def __init__(self, slide: Slide, stain: Stain, settings: AnalysisSettings) -> None:
        self.slide, self.stain, self.settings = slide, stain, settings
        self.device: Device = slide.device
        self.shape = slide.get_shape(settings.map_mpp)
        self._densities, self._gains = map(self.device.xp.asarray, (stain.densities, stain.gains))
        # A label image has half the resolution of its scale.
        self._middle_step = round(settings.middle_superpixel_um / (2 * settings.middle_mpp))
        self._fine_step = round(settings.fine_superpixel_um / (2 * settings.fine_mpp))
        # Blocks start on both grids, so that they seed the same superpixels where they overlap.
        fine_labels = 2 * settings.fine_upsample_factor
        self._alignment = math.lcm(
            self._middle_step // math.gcd(self._middle_step, 2),
            self._fine_step // math.gcd(self._fine_step, fine_labels),
        )
        self._halo = math.ceil(HALO_CELLS * self._middle_step / 2 / self._alignment) * self._alignment

    def plan_blocks(self, overview: Overview) -> list[Box]:
        """Return the blocks whose overview is not all background.

        The density limits are halved, since an overview pixel can mix tissue with glass.
        """
        return [
            core
            for core in split_into_blocks(
                self.shape, BLOCK_PX // (4 * self.settings.fine_upsample_factor), self._alignment
            )
            if not compute_background_mask(CPU, overview.crop_rgb(core), self.stain.densities, self.settings, 0.5).all()
        ]

    def read_coarse_image(self, core: Box, min_halo: int = 0) -> CoarseImage:
        """Read `core` with the halo that `read_tissue_block` needs, or `min_halo` map pixels if that is more."""
        box = add_halo(core, max(self._halo, min_halo), self.shape)
        return CoarseImage(box, read_block(self.slide, self.settings.map_mpp, box, 1))

    def read_tissue_block(self, core: Box, coarse: CoarseImage | None = None) -> TissueBlock | None:
        """Read the part of `core` where the coarse scale finds tissue; return None if there is none."""
        device, settings = self.device, self.settings
        outer_box = add_halo(core, self._halo, self.shape)
        rgb = device.xp.ascontiguousarray((coarse or self.read_coarse_image(core)).crop_rgb(outer_box))
        step = round(settings.coarse_superpixel_um / settings.map_mpp)
        planes = convert_to_hsd(device, rgb, self._densities, self._gains)[:3]
        superpixels = segment_slic(device, planes, device.xp.zeros(outer_box.shape, np.int32), step, 3 * COMPACTNESS)
        labels = self._get_nonempty_labels(superpixels)
        tissue_labels = labels[self._contains_tissue(superpixels, labels, self._compute_background_mask(rgb))]
        zones = rasterize_values(device, superpixels, tissue_labels, 0, -1)
        tissue_core = crop_to_mask(core, device.to_host(zones[core.get_slices_within(outer_box)] == 0), self._alignment)
        if tissue_core is None:
            return None
        box = add_halo(tissue_core, self._halo, self.shape)
        rgb = read_block(self.slide, settings.map_mpp, box, 4)
        return TissueBlock(
            tissue_core, box, rgb, self._compute_background_mask(rgb), zones[box.get_slices_within(outer_box)]
        )

    def compute_planes(self, rgb: Array) -> FeaturePlanes:
        """Return the feature planes of `rgb`, normalised by the slide's stain."""
        return compute_feature_planes(self.device, rgb, self._densities, self._gains)

    def extract_middle_layer(self, block: TissueBlock, planes: FeaturePlanes) -> SuperpixelLayer | None:
        """Return the middle-scale layer, with `MIDDLE_FEATURE_NAMES`; None if no superpixel contains tissue."""
        device = self.device
        superpixels = segment_slic(
            device, planes.smooth, upsample_nearest(block.zones, 2), self._middle_step, COMPACTNESS
        )
        labels = self._get_nonempty_labels(superpixels)
        rows = device.xp.flatnonzero(self._contains_tissue(superpixels, labels, block.background_mask))
        if not len(rows):
            return None
        features = append_context_features(
            device, compute_local_features(device, planes, superpixels, labels), superpixels, labels
        )
        return SuperpixelLayer(superpixels, labels[rows], features[rows])

    def extract_fine_layer(
        self, block: TissueBlock, planes: FeaturePlanes, middle: SuperpixelLayer, parent_rows: Array
    ) -> SuperpixelLayer | None:
        """Return the fine-scale layer, with `FINE_FEATURE_NAMES`, within `parent_rows` of `middle`; or None."""
        device, upsample_factor, background_mask = (
            self.device,
            self.settings.fine_upsample_factor,
            block.background_mask,
        )
        if upsample_factor > 1:
            rgb = read_block(self.slide, self.settings.map_mpp, block.box, 4 * upsample_factor)
            planes, background_mask = self.compute_planes(rgb), self._compute_background_mask(rgb)
        zones = upsample_nearest(
            rasterize_values(device, middle.superpixels, middle.selected_labels[parent_rows], 0, -1), upsample_factor
        )
        superpixels = segment_slic(device, planes.smooth, zones, self._fine_step, COMPACTNESS)
        labels = self._get_nonempty_labels(superpixels)
        centres = (superpixels.centres[labels] + SUBPIXEL_SCALE // 2) // (SUBPIXEL_SCALE * upsample_factor)
        middle_rows = tabulate_values(
            device, middle.superpixels, middle.selected_labels, device.xp.arange(len(middle.selected_labels)), -1
        )
        parent = middle_rows.take(
            middle.superpixels.labels.take(centres[:, 0] * middle.superpixels.labels.shape[1] + centres[:, 1])
        )
        rows = device.xp.flatnonzero(self._contains_tissue(superpixels, labels, background_mask) & (parent >= 0))
        if not len(rows):
            return None
        local_features = compute_local_features(device, planes, superpixels, labels[rows])
        features = device.xp.concatenate([local_features, middle.features[parent[rows]]], axis=1)
        return SuperpixelLayer(superpixels, labels[rows], features, parent[rows])

    def _compute_background_mask(self, rgb: Array) -> Array:
        return compute_background_mask(self.device, rgb, self._densities, self.settings)

    def _get_nonempty_labels(self, superpixels: Superpixels) -> Array:
        return self.device.xp.flatnonzero(superpixels.sizes).astype(np.int32)

    def _contains_tissue(self, superpixels: Superpixels, labels: Array, background_mask: Array) -> Array:
        return (
            compute_histograms(self.device, superpixels, labels, background_mask[None], 2)[:, 0, 1]
            <= self.settings.background_share
        )


def rasterize_values(
    device: Device, superpixels: Superpixels, selected_labels: Array, values: Array | int, fill_value: int
) -> Array:
    """Return an int32 image, shaped like the labels, with `values` on `selected_labels` and `fill_value` elsewhere."""
    return tabulate_values(device, superpixels, selected_labels, values, fill_value).take(superpixels.labels)


def tabulate_values(
    device: Device, superpixels: Superpixels, selected_labels: Array, values: Array | int, fill_value: int
) -> Array:
    """Return the int32 table that `rasterize_values` indexes by label. The label -1 indexes its extra last entry."""
    table = device.xp.full(len(superpixels.sizes) + 1, fill_value, np.int32)
    table[selected_labels] = values
    return table
