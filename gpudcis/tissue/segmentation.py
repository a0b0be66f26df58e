"""Classification of every superpixel of a slide, block by block."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import shapely

from gpudcis.kernels.colour import compute_colour_histograms
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.focus import LEVEL_COUNT, measure_detail
from gpudcis.kernels.neighbourhood import compute_neighbour_mean, find_neighbours
from gpudcis.kernels.slic import SUBPIXEL_SCALE
from gpudcis.kernels.smoothing import halve_resolution
from gpudcis.models.classifiers import TissueModel
from gpudcis.models.network import NetworkClass
from gpudcis.tissue.overview import Overview
from gpudcis.tissue.quality.artifacts import ARTIFACT_HALO_PX, find_artifacts, get_exclusion_mask, overlay_artifacts
from gpudcis.tissue.quality.focus import FOCUS_CELL_PX
from gpudcis.tissue.refinement import predict_block, refine_block
from gpudcis.tissue.superpixels import SuperpixelExtractor, SuperpixelLayer, TissueBlock, rasterize_values
from gpudcis.tissue.tissue_map import NETWORK_CELL_PX, STAIN_CELL_PX, TissueClass, TissueMap
from gpudcis.utils.geometry import Box, add_halo, get_cell_box, get_slices, upsample_nearest
from gpudcis.utils.progress import FractionCallback
from gpudcis.utils.thread_pool import ThreadPool

EPITHELIUM_TIE_MARGIN = 0.02
"""Epithelium is chosen if its probability is within this of the highest, since missed epithelium is never scored."""
_GLASS, _EPITHELIUM = TissueClass.GLASS.value, TissueClass.EPITHELIUM.value


class _ClassifiedBlock(NamedTuple):
    """The host arrays for `core`, the part of a block that holds tissue."""

    core: Box
    class_map: np.ndarray
    epithelium_um: np.ndarray
    colour_histograms: np.ndarray
    detail: np.ndarray
    probabilities: np.ndarray | None


def segment_tissue(
    extractor: SuperpixelExtractor,
    overview: Overview,
    model: TissueModel,
    pool: ThreadPool,
    progress: FractionCallback,
    area_um: shapely.Geometry | None = None,
) -> tuple[TissueMap, np.ndarray]:
    """Return the tissue map, with pen and debris excluded, and the `measure_detail` values of each focus cell."""
    bounds = Box(0, 0, *extractor.shape)
    class_map = np.zeros(bounds.shape, np.uint8)
    histograms = np.zeros((*get_cell_box(bounds, STAIN_CELL_PX).shape, 3, 256), np.int32)
    detail = np.zeros((*get_cell_box(bounds, FOCUS_CELL_PX).shape, LEVEL_COUNT), np.float32)
    points, probabilities = [np.empty((0, 2), np.float32)], None
    if model.network:
        probabilities = np.zeros((len(NetworkClass), *get_cell_box(bounds, NETWORK_CELL_PX).shape), np.uint8)
        probabilities[NetworkClass.STROMA] = 255
    cores = extractor.plan_blocks(overview)
    if area_um is not None:
        top, left, bottom, right = np.reshape(cores, (-1, 4)).T * extractor.settings.map_mpp
        cores = list(compress(cores, shapely.intersects(area_um, shapely.box(left, top, right, bottom))))
    for index, (core_classes, block) in enumerate(pool.map(partial(_segment_block, extractor, overview, model), cores)):
        class_map[get_slices(cores[index])] = core_classes
        if block:
            histograms[get_slices(get_cell_box(block.core, STAIN_CELL_PX))] += block.colour_histograms
            detail[get_slices(get_cell_box(block.core, FOCUS_CELL_PX))] = block.detail
            points.append(block.epithelium_um)
            if probabilities is not None and block.probabilities is not None:
                probabilities[:, *get_slices(get_cell_box(block.core, NETWORK_CELL_PX))] = block.probabilities
        progress((index + 1) / len(cores))
    mpp, stain = extractor.settings.map_mpp, extractor.stain
    return TissueMap(class_map, mpp, np.concatenate(points), stain, histograms, probabilities), detail


def _segment_block(
    extractor: SuperpixelExtractor, overview: Overview, model: TissueModel, core: Box
) -> tuple[np.ndarray, _ClassifiedBlock | None]:
    """Return the class map of `core`, artifacts included, and the measurements of its tissue if it has any."""
    box, coarse = add_halo(core, ARTIFACT_HALO_PX, extractor.shape), extractor.read_coarse_image(core, ARTIFACT_HALO_PX)
    rgb = overview.crop_rgb(box) if overview.downsample_factor == 1 else extractor.device.to_host(coarse.crop_rgb(box))
    artifacts = find_artifacts(rgb, box, overview.screening)
    class_map, classified = np.zeros(core.shape, np.uint8), None
    if block := extractor.read_tissue_block(core, coarse):
        classified = _classify_block(extractor, model, _mask_artifacts(extractor.device, block, artifacts, box))
    if classified:
        if classified.probabilities is not None:
            refined = refine_block(
                classified.core,
                classified.class_map,
                classified.epithelium_um,
                classified.probabilities,
                extractor.settings.map_mpp,
            )
            classified = classified._replace(**refined._asdict())
        class_map[classified.core.get_slices_within(core)] = classified.class_map
    return overlay_artifacts(class_map, artifacts[core.get_slices_within(box)]), classified


def _mask_artifacts(device: Device, block: TissueBlock, artifacts: np.ndarray, box: Box) -> TissueBlock:
    """Add `artifacts`, a map of `box`, to the background, so that they are neither classified nor counted as stain."""
    excluded = get_exclusion_mask(artifacts)
    if not excluded.any():
        return block
    overlap, mask = box.clip(block.box), np.zeros(block.box.shape, np.uint8)
    mask[overlap.get_slices_within(block.box)] = excluded[overlap.get_slices_within(box)]
    return replace(block, background_mask=block.background_mask | upsample_nearest(device.xp.asarray(mask), 4))


def _classify_block(extractor: SuperpixelExtractor, model: TissueModel, block: TissueBlock) -> _ClassifiedBlock | None:
    device, xp, settings = extractor.device, extractor.device.xp, extractor.settings
    planes = extractor.compute_planes(block.rgb)
    middle = extractor.extract_middle_layer(block, planes)
    if middle is None:
        return None
    classes = device.upload_constant(np.array([TissueClass[name.upper()] for name in model.classes], np.int32))
    probabilities = model.middle.predict_probabilities(device, middle.features)
    middle_classes = classes[_select_class_indices(probabilities)]
    class_map = rasterize_values(device, middle.superpixels, middle.selected_labels, middle_classes, _GLASS)[::2, ::2]
    points = np.empty((0, 2), np.float32)
    needs_refinement = (middle_classes == _EPITHELIUM) | (probabilities.max(axis=1) < settings.confidence)
    if fine := extractor.extract_fine_layer(block, planes, middle, xp.flatnonzero(needs_refinement)):
        fine_probabilities = model.fine.predict_probabilities(device, fine.features)
        neighbours = find_neighbours(device, fine.superpixels, fine.selected_labels, 1)
        neighbour_mean = compute_neighbour_mean(device, fine_probabilities, neighbours)
        probabilities = 0.6 * fine_probabilities + 0.15 * neighbour_mean + 0.25 * probabilities[fine.parent_rows]
        fine_classes = classes[_select_class_indices(probabilities)]
        to_map = np.s_[:: 2 * settings.fine_upsample_factor, :: 2 * settings.fine_upsample_factor]
        refined = rasterize_values(device, fine.superpixels, fine.selected_labels, fine_classes, _GLASS)
        class_map = xp.where(fine.superpixels.labels[to_map] >= 0, refined[to_map], class_map)
        points = _compute_centres_um(extractor, block, fine, fine_classes == _EPITHELIUM)
    # Fat and loose stroma are mostly background pixels, which do not count as tissue.
    gaps = (halve_resolution(device, block.background_mask * np.uint8(64), 2) > 32) & (class_map != _EPITHELIUM)
    class_map = xp.where(gaps, _GLASS, class_map).astype(np.uint8)
    class_map = device.to_host(class_map[block.core.get_slices_within(block.box)])
    cell_probabilities = predict_block(device, model.network, extractor.stain, block) if model.network else None
    histograms, detail = _compute_block_histograms(device, block), _measure_block_detail(device, block)
    return _ClassifiedBlock(block.core, class_map, points, histograms, detail, cell_probabilities)


def _select_class_indices(probabilities: Array) -> Array:
    """Return each row's most probable column; column 0, epithelium, wins within `EPITHELIUM_TIE_MARGIN`."""
    others = probabilities[:, 1:]
    return (others.argmax(axis=1) + 1) * (probabilities[:, 0] + EPITHELIUM_TIE_MARGIN < others.max(axis=1))


def _compute_centres_um(
    extractor: SuperpixelExtractor, block: TissueBlock, fine: SuperpixelLayer, row_mask: Array
) -> np.ndarray:
    """Return the (x, y) centres of the superpixels in `row_mask` whose seeds lie in the block's core."""
    labels = fine.selected_labels[row_mask]
    centres, labels = map(extractor.device.to_host, (fine.superpixels.centres[labels], labels))
    factor, origin = 2 * extractor.settings.fine_upsample_factor, np.array(block.box[:2])
    seeds = np.column_stack(np.divmod(labels, fine.superpixels.grid[1])) * fine.superpixels.step / factor + origin
    in_core = ((seeds >= block.core[:2]) & (seeds < block.core[2:])).all(axis=1)
    positions = (centres[in_core] / SUBPIXEL_SCALE + 0.5) / factor + origin
    return (positions[:, ::-1] * extractor.settings.map_mpp).astype(np.float32)


def _measure_block_detail(device: Device, block: TissueBlock) -> np.ndarray:
    rows, columns = (slice(4 * span.start, 4 * span.stop) for span in block.core.get_slices_within(block.box))
    return measure_detail(device, block.rgb[rows, columns], get_cell_box(block.core, FOCUS_CELL_PX).shape)


def _compute_block_histograms(device: Device, block: TissueBlock) -> np.ndarray:
    """Return the colour histograms of every second tissue pixel, for each stain cell that the core overlaps."""
    xp, core, cells = device.xp, block.core, get_cell_box(block.core, STAIN_CELL_PX)
    rows, columns = (slice(4 * span.start, 4 * span.stop, 2) for span in core.get_slices_within(block.box))
    cell_rows = xp.arange(2 * core.top, 2 * core.bottom, dtype=np.int32) // (2 * STAIN_CELL_PX) - cells.top
    cell_columns = xp.arange(2 * core.left, 2 * core.right, dtype=np.int32) // (2 * STAIN_CELL_PX) - cells.left
    rgb, background = (xp.ascontiguousarray(image[rows, columns]) for image in (block.rgb, block.background_mask))
    row_count, column_count = cells.shape
    counts = compute_colour_histograms(
        device, rgb, background, cell_rows * column_count, cell_columns, row_count * column_count
    )
    return device.to_host(counts).reshape(*cells.shape, 3, 256)
