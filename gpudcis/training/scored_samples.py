"""The regions that a base model scores on labelled slides: the input of an adaptation."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpudcis.config import Settings
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.models.bundle import ADAPTATION_ROLE, Bundle
from gpudcis.models.classifiers import TissueModel
from gpudcis.pipeline.model_loader import load_tissue_model
from gpudcis.regions.feature_sets import extract_region_features
from gpudcis.regions.scoring import RegionScorer
from gpudcis.training.augmentation import AugmentedSlide
from gpudcis.training.cache import Arrays
from gpudcis.training.regions import (
    IGNORED,
    MIN_COVERED_FRACTION,
    UNLABELED,
    analyse_labeled_slide,
    compute_covered_fractions,
    label_regions,
)
from gpudcis.training.sampling import Sampler, SlideSample
from gpudcis.utils.thread_pool import ThreadPool


def collect_scored_samples(sampler: Sampler, entries: Sequence[ManifestEntry], base: Bundle) -> list[SlideSample]:
    """Return `features` [n, F], `labels` and `scores` [n, 2] for the ducts and candidate invasive areas of each slide.

    The scores are those of `base` without its adaptation. Raises `InputError` if no entry has a label or annotations.
    """
    labeled_entries = [entry for entry in entries if entry.label or entry.annotations]
    if not labeled_entries:
        raise InputError("no slide of the manifest has a label or annotations, which `train regions` requires")
    model = dataclasses.replace(base.load_region_model(), adaptation=None)
    scorer = RegionScorer(model, base.regions.features, (base.threshold, base.invasive_threshold))
    file_names = [name for part in base.manifest.parts for role, name in part.files.items() if role != ADAPTATION_ROLE]
    extractor = partial(_extract_scored_regions, sampler.settings, load_tissue_model(base), scorer)
    return sampler.collect_samples(labeled_entries, extractor, ["scored regions", file_names, scorer.thresholds])


def _extract_scored_regions(
    settings: Settings, model: TissueModel, scorer: RegionScorer, entry: ManifestEntry, slide: AugmentedSlide
) -> Arrays:
    source, tissue, ducts, outlines, slide_label = analyse_labeled_slide(settings, model, entry, slide)
    features = extract_region_features(
        source, tissue, ducts, scorer.feature_names, settings.analysis, ThreadPool(), lambda _: None
    )
    scores = scorer.model.predict_scores(CPU, features)
    labels = np.array(label_regions(ducts, outlines, slide_label), "U8")
    if scorer.uses_network(tissue):
        dcis_threshold, invasive_threshold = scorer.thresholds
        is_dcis = scores[:, 0] >= dcis_threshold
        # Include the areas under the threshold, which an adaptation may flag.
        area_scorer = scorer._replace(thresholds=(dcis_threshold, 0))
        areas = area_scorer.find_invasive_areas(CPU, tissue, slide.extent_um, np.array(ducts, object)[is_dcis])
        area_labels = np.array(label_regions(list(areas.outlines_um), outlines, slide_label), "U8")
        area_labels[area_labels == "dcis"] = UNLABELED  # An area is never classified as DCIS.
        # A nest that is merged into a flagged area is already reported as invasive, whatever its own score.
        flagged_areas = list(areas.outlines_um[areas.scores[:, 1] >= invasive_threshold])
        is_merged = ~is_dcis & (compute_covered_fractions(ducts, flagged_areas) >= MIN_COVERED_FRACTION)
        labels[is_merged & (labels != "benign") & (labels != "dcis")] = IGNORED
        features, scores = np.concatenate([features, areas.features]), np.concatenate([scores, areas.scores])
        labels = np.concatenate([labels, area_labels])
    if slide_label in ("dcis", "invasive") and not entry.annotations and (is_labeled := labels == slide_label).any():
        # The label says only that one region is a lesion; the others may be normal ducts.
        indices = np.flatnonzero(is_labeled)
        labels[np.delete(indices, scores[indices, int(slide_label == "invasive")].argmax())] = UNLABELED
    mask = labels != IGNORED
    return {"features": features[mask], "labels": labels[mask], "scores": scores[mask]}
