"""Training the region model: labelled regions from outlines or slide labels, then cross-validated fitting."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations import check_on_tissue, read_outlines
from gpudcis.config import Settings
from gpudcis.ducts import find_ducts
from gpudcis.errors import InputError
from gpudcis.evaluation.curves import compute_auc_interval, compute_roc_auc
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.models.classifiers import CLASS_PAIRS, RegionModel, TissueModel, couple_probabilities
from gpudcis.regions.feature_sets import extract_region_features
from gpudcis.slides.slide import Slide
from gpudcis.tissue import find_tissue
from gpudcis.tissue.cavities import compute_duct_points
from gpudcis.tissue.tissue_map import TissueMap
from gpudcis.training.augmentation import AugmentedSlide
from gpudcis.training.cache import Arrays
from gpudcis.training.folds import assign_patient_folds
from gpudcis.training.pairwise import (
    LabeledSamples,
    create_constant_classifier,
    fit_pairwise_classifier,
    select_feature_columns,
)
from gpudcis.training.sampling import Sampler, SlideSample
from gpudcis.utils.thread_pool import ThreadPool

REGION_CLASSES = ("benign", "dcis", "invasive")
UNLABELED, IGNORED = "", "ignore"
MIN_COVERED_FRACTION = 0.5
"""The fraction of a region's area that outlines must cover to label it."""
MIN_PATIENT_COUNT = 2
FIELD_AREA_UM2 = 5e5
"""The approximate area of one microscope field, which is the unit of sample weight."""
MAX_FIELD_AREA_UM2 = 4e6
"""The largest image whose regions all take its `dcis` or `invasive` label."""
_IMPOSSIBLE_LOG_ODDS = -20.0


class RegionFit(NamedTuple):
    model: RegionModel
    threshold: float
    invasive_threshold: float | None
    """None if the invasive classifiers were not fitted."""
    record: dict[str, Any]
    """Counts, selected parameters and metrics for the model card."""


class LabeledSlide(NamedTuple):
    """A training slide after the tissue and duct stages. Geometry is in µm."""

    source: Slide
    """The slide to read region features from."""
    tissue: TissueMap
    ducts: list[Geometry]
    outlines: dict[str, list[Geometry]]
    slide_label: str | None
    """The slide's label, if it can label individual regions."""


def analyse_labeled_slide(
    settings: Settings, model: TissueModel, entry: ManifestEntry, slide: AugmentedSlide
) -> LabeledSlide:
    """Find the tissue and ducts of `slide`, and read the outlines of `entry`. Raises `InputError` for invalid ones."""
    pool, analysis = ThreadPool(), settings.analysis
    tissue, overview = find_tissue(slide, model, settings, pool, lambda _: None)
    level0_outlines = read_outlines(entry.annotations, slide.info, settings.labels) if entry.annotations else {}
    if entry.annotations and slide.is_upright:
        check_on_tissue(entry.annotations, level0_outlines, tissue.class_map, slide.info)
    outlines = {
        name: [shapely.transform(outline, slide.transform_from_level0) for outline in level0_outlines.get(name, ())]
        for name in (*REGION_CLASSES, IGNORED)
    }
    ducts: list[Geometry] = find_ducts(compute_duct_points(tissue, analysis), slide.extent_um, analysis, pool.map)
    # A lesion label says nothing about the individual regions of a slide that is much larger than one field.
    is_label_usable = entry.label in ("normal", "benign") or math.prod(slide.extent_um) <= MAX_FIELD_AREA_UM2
    return LabeledSlide(overview.slide, tissue, ducts, outlines, entry.label if is_label_usable else None)


def extract_region_samples(
    settings: Settings, model: TissueModel, feature_names: Sequence[str], entry: ManifestEntry, slide: AugmentedSlide
) -> Arrays:
    """Return `features` [n, F], `labels`, `areas_um2` and `is_detected` for the regions of `slide`.

    The rows are the detected regions, followed by the outlines in which no region was detected.
    """
    source, tissue, ducts, outlines, slide_label = analyse_labeled_slide(settings, model, entry, slide)
    labels = label_regions(ducts, outlines, slide_label)
    missed = _find_missed_outlines(ducts, labels, outlines, shapely.box(0, 0, *slide.extent_um))
    missed_outlines = [outline for _, outline in missed]
    features = [
        extract_region_features(source, tissue, regions, feature_names, settings.analysis, ThreadPool(), lambda _: None)
        for regions in (ducts, missed_outlines)
    ]
    return {
        "features": np.concatenate(features),
        "labels": np.array([*labels, *(name for name, _ in missed)], str),
        "areas_um2": np.array([region.area for region in (*ducts, *missed_outlines)]),
        "is_detected": np.arange(len(ducts) + len(missed)) < len(ducts),
    }


def label_regions(regions: list[Geometry], outlines: dict[str, list[Geometry]], slide_label: str | None) -> list[str]:
    """Return each region's class: that of the `outlines` that cover it, or else one derived from `slide_label`.

    Uncovered regions are benign on a normal or benign slide, and `UNLABELED` on any other slide with lesion outlines.
    """
    if slide_label in ("normal", "benign"):
        default = "benign"
    else:
        default = slide_label if slide_label and not (outlines["dcis"] or outlines["invasive"]) else UNLABELED
    labels = np.full(len(regions), default, object)
    for name, class_outlines in outlines.items():
        labels[compute_covered_fractions(regions, class_outlines) >= MIN_COVERED_FRACTION] = name
    return list(labels)


def compute_covered_fractions(shapes: list[Geometry], covers: list[Geometry]) -> np.ndarray:
    """Return the fraction of each of `shapes` that lies inside the union of `covers`."""
    if not shapes or not covers:
        return np.zeros(len(shapes))
    cover_parts, shape_array = shapely.get_parts(shapely.union_all(covers)), np.array(shapes, object)
    shape_indices, cover_indices = shapely.STRtree(cover_parts).query(shape_array, "intersects")
    overlap_areas = shapely.area(shapely.intersection(shape_array[shape_indices], cover_parts[cover_indices]))
    return np.bincount(shape_indices, overlap_areas, len(shapes)) / shapely.area(shape_array)


def _find_missed_outlines(
    ducts: list[Geometry], labels: list[str], outlines: dict[str, list[Geometry]], extent: Geometry
) -> list[tuple[str, Geometry]]:
    """Return the class and polygon of each outline that regions of its class cover by less than 10%."""
    missed = []
    for name in REGION_CLASSES:
        regions = [duct for duct, label in zip(ducts, labels, strict=True) if label == name]
        parts = [part for outline in outlines[name] for part in shapely.get_parts(outline & extent) if part.area]
        fractions = compute_covered_fractions(parts, regions)
        missed += [(name, part) for part, fraction in zip(parts, fractions, strict=True) if fraction < 0.1]
    return missed


def fit_regions(
    sampler: Sampler, samples: Sequence[SlideSample], feature_names: Sequence[str], base: RegionModel | None
) -> RegionFit:
    """Fit the pairwise classifiers and thresholds. A pair with too few patients is copied from `base`.

    Without a `base`, such a pair never predicts invasive carcinoma.
    Raises `InputError` if DCIS or benign has fewer than `MIN_PATIENT_COUNT` patients.
    """
    settings = sampler.settings.training
    features, labels, is_detected = (
        np.concatenate([sample.arrays[name] for sample in samples]) for name in ("features", "labels", "is_detected")
    )
    sample_indices = np.repeat(np.arange(len(samples)), [len(sample.arrays["labels"]) for sample in samples])
    weights = np.concatenate(
        [compute_region_weights(sample.arrays["areas_um2"], sample.arrays["labels"]) for sample in samples]
    )
    patients = np.array([sample.entry.patient for sample in samples])[sample_indices]
    patient_counts = {name: len(set(patients[labels == name])) for name in REGION_CLASSES}
    for name in ("dcis", "benign"):
        if patient_counts[name] < MIN_PATIENT_COUNT:
            raise InputError(
                f"{name} regions were found for {patient_counts[name]} patient(s), and cross-validation needs at least "
                f"{MIN_PATIENT_COUNT}: add {name} outlines, or fields labelled {name}"
            )
    classifiers, log_odds, parameters, step_counter = {}, {}, {}, itertools.count(1)
    fitted_pairs = [
        name for name, pair in CLASS_PAIRS.items() if min(map(patient_counts.__getitem__, pair)) >= MIN_PATIENT_COUNT
    ]
    folds = assign_patient_folds(patients, labels, settings.folds, settings.seed)
    prior_odds = {str(name): odds for name, odds in settings.prior_odds.items()}
    step_count = len(fitted_pairs) * (len(set(folds)) + 1)
    for name, (positive, negative) in CLASS_PAIRS.items():
        if name in fitted_pairs:
            classifiers[name], log_odds[name], parameters[name] = fit_pairwise_classifier(
                sampler.device,
                settings,
                select_feature_columns(name, feature_names, settings),
                LabeledSamples(features, labels == positive, weights),
                np.isin(labels, (positive, negative)),
                folds,
                math.log(prior_odds.get(name, 1)),
                lambda: sampler.report_progress("classifiers", next(step_counter) / step_count),
            )
        else:
            classifiers[name] = base.classifiers[name] if base else create_constant_classifier(_IMPOSSIBLE_LOG_ODDS)
            log_odds[name] = classifiers[name].compute_log_odds(CPU, features)
    slide_scores, is_scored = np.zeros((len(samples), 2)), is_detected & (labels != IGNORED)
    np.maximum.at(slide_scores, sample_indices[is_scored], couple_probabilities(log_odds)[is_scored])
    slide_labels = np.array([_get_slide_label(sample) for sample in samples])
    threshold, invasive_threshold = (
        _select_threshold(slide_scores[slide_labels == name, column], slide_scores[slide_labels == "benign", column])
        for column, name in enumerate(("dcis", "invasive"))
    )
    record = {
        "regions": {name: int((labels == name).sum()) for name in REGION_CLASSES},
        "choices": parameters,
        "kept_from_base": [name for name in CLASS_PAIRS if base and name not in fitted_pairs],
        "without_invasive_class": not base and len(fitted_pairs) == 1,
        "cross_validation": _compute_slide_metrics(samples, slide_labels, slide_scores[:, 0], threshold),
    }
    return RegionFit(RegionModel(classifiers), threshold, invasive_threshold if len(fitted_pairs) > 1 else None, record)


def compute_region_weights(areas_um2: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Weight one slide's regions so that each class sums to the square root of its area in fields, and at least 1."""
    areas_um2 = np.minimum(areas_um2, FIELD_AREA_UM2)
    # A slide label describes the main lesion, so it is unreliable for small regions unless it is benign.
    weights = np.where(labels == "benign", np.sqrt(areas_um2), areas_um2)
    for name in np.unique(labels):
        in_class = labels == name
        weights[in_class] *= np.sqrt(max(areas_um2[in_class].sum() / FIELD_AREA_UM2, 1)) / weights[in_class].sum()
    return weights


def _get_slide_label(sample: SlideSample) -> str:
    if sample.entry.label:
        return "benign" if sample.entry.label == "normal" else sample.entry.label
    return next((name for name in reversed(REGION_CLASSES) if name in sample.arrays["labels"]), UNLABELED)


def _select_threshold(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the median threshold whose sensitivity plus specificity is within 0.03 of the (noisy) maximum."""
    if not len(positive_scores) or not len(negative_scores):
        return 0.5
    thresholds = np.arange(0.05, 0.96, 0.01)
    sums = (positive_scores[:, None] >= thresholds).mean(axis=0) + (negative_scores[:, None] < thresholds).mean(axis=0)
    return round(float(np.median(thresholds[sums >= sums.max() - 0.03])), 2)


def _compute_slide_metrics(
    samples: Sequence[SlideSample], slide_labels: np.ndarray, dcis_scores: np.ndarray, threshold: float
) -> dict[str, Any]:
    """Return the metrics of DCIS against benign slides, without augmented copies; empty if a class is absent."""
    mask = np.array([not sample.is_augmented for sample in samples]) & np.isin(slide_labels, ("dcis", "benign"))
    is_dcis, scores = slide_labels[mask] == "dcis", dcis_scores[mask]
    if is_dcis.all() or not is_dcis.any():
        return {}
    patients = np.array([sample.entry.patient for sample in samples])[mask]
    return {
        "auc": round(compute_roc_auc(is_dcis, scores), 3),
        "auc_ci95": np.round(compute_auc_interval(is_dcis, scores, patients) or (), 3).tolist(),
        "sensitivity": round(float((scores[is_dcis] >= threshold).mean()), 3),
        "specificity": round(float((scores[~is_dcis] < threshold).mean()), 3),
    }
