"""Models that are trained without some patients or one source, and their results on what was left out."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from recipe import (
    DIAGNOSED_SOURCES,
    WORK_DIRECTORY,
    create_sampler,
    is_left_out,
    read_diagnoses,
    read_source_entries,
    read_training_entries,
)

from gpudcis.annotations import read_outlines
from gpudcis.config import Settings
from gpudcis.ducts import find_ducts
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.models.bundle import load_bundle
from gpudcis.models.classifiers import RegionModel, TissueModel
from gpudcis.regions.feature_sets import extract_region_features
from gpudcis.regions.network_features import NETWORK_FEATURE_NAMES
from gpudcis.regions.scoring import RegionScorer, ScoredRegions
from gpudcis.slides import open_slide
from gpudcis.tissue import find_tissue
from gpudcis.tissue.cavities import compute_duct_points
from gpudcis.tissue.tissue_map import TISSUE_CLASSES, TissueMap
from gpudcis.training.regions import fit_regions
from gpudcis.training.sampling import SlideSample
from gpudcis.training.train import collect_region_samples
from gpudcis.utils.thread_pool import ThreadPool

FALSE_FLAGS_PER_100_MM2 = (9, 17)
"""DCIS and invasive flags. The benign images were selected for their lesions and artefacts, and the bundled
network is trained for longer, so a slide has fewer. At lower rates, sensitivity falls steeply."""


class AnalysedImage(NamedTuple):
    """One image after the stages that do not depend on the region classifier. Geometry is in µm."""

    source: str
    entry: ManifestEntry
    """With the source's own labels."""
    lesions: list[shapely.Geometry]
    tissue: TissueMap
    tissue_mm2: float
    extent_um: tuple[float, float]
    ducts: list[shapely.Polygon]
    features: np.ndarray

    @property
    def is_disputed(self) -> bool:
        """Whether `diagnoses.csv` withdraws the source's label."""
        return read_diagnoses().get(f"{self.source}/{self.entry.slide.stem}", "unchanged") is None

    @property
    def is_benign(self) -> bool:
        return self.entry.label in ("benign", "normal") and not self.is_disputed

    def score_regions(self, model: RegionModel, thresholds: tuple[float, float]) -> ScoredRegions:
        """Return the regions that the pipeline would report."""
        scorer = RegionScorer(model, NETWORK_FEATURE_NAMES, thresholds)
        return scorer.score_regions(CPU, self.tissue, self.extent_um, self.ducts, self.features)


def get_left_out_directory(split: str) -> Path:
    """Return the directory of the bundle whose network has not seen the images that `split` leaves out."""
    return WORK_DIRECTORY / f"without-{split}"


def ignore_progress(*_: object) -> None:
    """A progress callback that does nothing."""


def collect_left_out_samples(data_directory: Path, split: str) -> list[SlideSample]:
    """Return the labelled regions that `split` leaves out, as measured by the network that has not seen them."""
    sampler, bundle = create_sampler("regions", ignore_progress), load_bundle(get_left_out_directory(split))
    entries = [
        entry
        for source in DIAGNOSED_SOURCES
        for entry in read_training_entries(data_directory, source)
        if is_left_out(split, source, entry)
    ]
    return collect_region_samples(sampler, entries, bundle, feature_names=NETWORK_FEATURE_NAMES)


def fit_classifier_without(samples: Sequence[SlideSample], source: str) -> RegionModel:
    """Fit a region classifier to the `samples` that are not from `source`."""
    others = [sample for sample in samples if sample.entry.slide.parents[1].name != source]
    return fit_regions(create_sampler("regions", ignore_progress), others, NETWORK_FEATURE_NAMES, None).model


def analyse_left_out_images(data_directory: Path, split: str) -> list[AnalysedImage]:
    """Analyse the images that `split` leaves out, with the network that has not seen them."""
    pool, images = ThreadPool(create_sampler("regions", ignore_progress).thread_count), []
    model = load_bundle(get_left_out_directory(split)).load_tissue_model()
    for source in DIAGNOSED_SOURCES:
        entries = [entry for entry in read_source_entries(data_directory, source) if is_left_out(split, source, entry)]
        images += pool.map(functools.partial(_analyse_image, source, model), entries)
    return images


def _analyse_image(source: str, model: TissueModel, entry: ManifestEntry) -> AnalysedImage:
    settings, pool = Settings(), ThreadPool()
    with open_slide(entry.slide, mpp=entry.mpp) as slide:
        tissue, _ = find_tissue(slide, model, settings, pool, ignore_progress)
        ducts = find_ducts(compute_duct_points(tissue, settings.analysis), slide.extent_um, settings.analysis, pool.map)
        features = extract_region_features(
            slide, tissue, ducts, NETWORK_FEATURE_NAMES, settings.analysis, pool, ignore_progress
        )
        outlines = read_outlines(entry.annotations, slide.info, settings.labels)["dcis"] if entry.annotations else []
        lesions = [shapely.transform(outline, lambda points: points * slide.info.mpp) for outline in outlines]
        tissue_mm2 = sum(area for name, area in tissue.compute_areas_mm2().items() if name in TISSUE_CLASSES)
        return AnalysedImage(source, entry, lesions, tissue, tissue_mm2, slide.extent_um, ducts, features)


def select_thresholds(images: Sequence[AnalysedImage], model: RegionModel) -> tuple[float, float]:
    """Return the lowest DCIS and invasive thresholds that keep the benign `images` within `FALSE_FLAGS_PER_100_MM2`."""
    benign_images, thresholds = [image for image in images if image.is_benign], [0.0, 0.0]
    tissue_mm2 = sum(image.tissue_mm2 for image in benign_images)
    # The DCIS threshold comes first, because invasive areas are found outside the ducts that it flags.
    for column, rate in enumerate(FALSE_FLAGS_PER_100_MM2):
        scored = (image.score_regions(model, (thresholds[0], 0)) for image in benign_images)
        scores = np.sort(np.concatenate([regions.scores[:, column] for regions in scored]))[::-1]
        thresholds[column] = float(np.floor(100 * scores[int(rate * tissue_mm2 / 100)]) + 1) / 100
    return thresholds[0], thresholds[1]
