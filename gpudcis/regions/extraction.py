"""Features from the pixels of all regions of a slide, block by block whatever the regions' number and size."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from shapely import Geometry

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.kernels.colour import convert_to_hsd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.filter_bank import STRIDE
from gpudcis.kernels.nuclei import NUCLEUS_FEATURE_NAMES, measure_nuclei
from gpudcis.kernels.slic import segment_slic
from gpudcis.kernels.smoothing import halve_resolution
from gpudcis.kernels.stain_classes import classify_stain
from gpudcis.regions.pooling import PIXEL_FEATURE_NAMES, RegionMeasurements, pool_region
from gpudcis.regions.rasterization import RasterOutline
from gpudcis.regions.texture import TEXTURE_NAMES, compute_texture_features
from gpudcis.slides.blocks import read_block
from gpudcis.slides.slide import Slide
from gpudcis.tissue.stain import fit_stain_classes
from gpudcis.tissue.tissue_map import TissueClass, TissueMap
from gpudcis.utils.geometry import Box, add_halo, ceil_divide, crop_to_mask, get_slices, split_into_blocks
from gpudcis.utils.progress import FractionCallback
from gpudcis.utils.thread_pool import ThreadPool

BLOCK_PX = 448
HALO_CELLS = 2
COMPACTNESS = 80
MIN_SUPERPIXEL_FRACTION = 0.2
"""As a fraction of a grid cell. Smaller superpixels are slivers at the outline, with noisy statistics."""
_NO_MEASUREMENTS = RegionMeasurements(
    np.empty((0, len(TEXTURE_NAMES)), np.float32),
    np.empty((0, len(NUCLEUS_FEATURE_NAMES)), np.float32),
    np.empty((0, 2), int),
)


def extract_pixel_features(
    slide: Slide,
    tissue: TissueMap,
    outlines_um: Sequence[Geometry],
    settings: AnalysisSettings,
    with_texture: bool,
    pool: ThreadPool,
    progress: FractionCallback,
) -> np.ndarray:
    """Return the float32 `PIXEL_FEATURE_NAMES`, one row per item of `outlines_um`, which must not overlap.

    The texture features are NaN unless `with_texture`.
    """
    outlines = RasterOutline.from_outlines(outlines_um, tissue.mpp, tissue.class_map.shape)
    features = np.full((len(outlines), len(PIXEL_FEATURE_NAMES)), np.nan, np.float32)
    stain_map = np.zeros(tissue.class_map.shape, np.uint8)
    step = round(settings.texture_superpixel_um / tissue.mpp)
    blocks = _plan_blocks(outlines, tissue.class_map.shape, step)
    last_block = {region: block_number for block_number, (_, regions) in enumerate(blocks, 1) for region in regions}
    pending: dict[int, list[RegionMeasurements]] = defaultdict(list)
    stain_classes = fit_stain_classes(tissue.stain)
    measured = pool.map(
        partial(_measure_block, slide, tissue, stain_classes, outlines, step, with_texture, stain_map), blocks
    )
    for block_number, ((_, regions), measurements) in enumerate(zip(blocks, measured, strict=True), 1):
        for region in regions:
            pending[region].append(measurements.get(region, _NO_MEASUREMENTS))
            if last_block[region] == block_number:
                features[region] = pool_region(outlines[region], pending.pop(region), tissue, stain_map)
        progress(block_number / len(blocks))
    return features


def _plan_blocks(outlines: list[RasterOutline], map_shape: tuple[int, ...], step: int) -> list[tuple[Box, list[int]]]:
    top, left, bottom, right = np.array([outline.box for outline in outlines]).reshape(-1, 4).T
    blocks = []
    for core in split_into_blocks(map_shape, BLOCK_PX, step):
        overlaps = (top < core.bottom) & (bottom > core.top) & (left < core.right) & (right > core.left)
        if overlaps.any():
            blocks.append((core, np.flatnonzero(overlaps).tolist()))
    return blocks


def _measure_block(
    slide: Slide,
    tissue: TissueMap,
    stain_classes: np.ndarray,
    outlines: list[RasterOutline],
    step: int,
    with_texture: bool,
    stain_map: np.ndarray,
    block: tuple[Box, list[int]],
) -> dict[int, RegionMeasurements]:
    """Return the measurements of each region in the block, and write the block's part of `stain_map`."""
    device, xp, (full_core, regions) = slide.device, slide.device.xp, block
    full_box = add_halo(full_core, HALO_CELLS * step, stain_map.shape)
    region_map = np.full(full_box.shape, -1, np.int32)
    for region in regions:
        outlines[region].rasterize_into(region_map, full_box, region)
    core = crop_to_mask(full_core, region_map[full_core.get_slices_within(full_box)] >= 0, step)
    if core is None:
        return {}
    box = add_halo(core, HALO_CELLS * step, stain_map.shape)
    # Epithelium only: lumens, necrosis and lymphocytes have their own features, and would bias these.
    region_map = np.where(
        tissue.class_map[get_slices(box)] == TissueClass.EPITHELIUM,
        region_map[box.get_slices_within(full_box)],
        np.int32(-1),
    )
    zones = xp.asarray(region_map)
    normalisation = device.upload_constant(tissue.stain.densities), xp.asarray(tissue.compute_local_gains(box, STRIDE))
    planes = convert_to_hsd(device, read_block(slide, tissue.mpp, box, STRIDE), *normalisation)
    halved = halve_resolution(device, planes)
    classes = classify_stain(device, planes, device.upload_constant(stain_classes), STRIDE)
    rows, columns = inner = core.get_slices_within(box)
    texture_regions, textures = np.empty(0, np.int32), _NO_MEASUREMENTS.texture
    if with_texture:
        texture_regions, textures = _measure_textures(device, planes, halved, zones, step, inner)
    y, x, nuclei = map(device.to_host, measure_nuclei(device, planes, halved, zones))
    y, x = y // (STRIDE // 2), x // (STRIDE // 2)
    in_core = (y >= rows.start) & (y < rows.stop) & (x >= columns.start) & (x < columns.stop)
    nucleus_regions, positions = np.where(in_core, region_map[y, x], -1), np.column_stack([y + box.top, x + box.left])
    stain_map[get_slices(core)] = device.to_host(classes[inner])
    measurements = {}
    for region in regions:
        stride = outlines[region].sample_stride
        nucleus_rows = np.flatnonzero(nucleus_regions == region)[::stride]
        measurements[region] = RegionMeasurements(
            textures[np.flatnonzero(texture_regions == region)[::stride]], nuclei[nucleus_rows], positions[nucleus_rows]
        )
    return measurements


def _measure_textures(
    device: Device, planes: Array, halved: Array, zones: Array, step: int, core: tuple[slice, slice]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the region index and the texture features of each superpixel that is seeded in `core`."""
    xp = device.xp
    superpixels = segment_slic(device, halve_resolution(device, halved[:3], 2), zones, step, COMPACTNESS)
    cells = tuple(slice(span.start // step, ceil_divide(span.stop, step)) for span in core)
    labels = xp.arange(len(superpixels.sizes), dtype=np.int32).reshape(superpixels.grid)[cells].ravel()
    selected_labels = labels[superpixels.sizes[labels] >= MIN_SUPERPIXEL_FRACTION * step**2]
    if not len(selected_labels):
        return np.empty(0, np.int32), _NO_MEASUREMENTS.texture
    return device.to_host(superpixels.zones[selected_labels]), device.to_host(
        compute_texture_features(device, planes, superpixels, selected_labels)
    )
