"""Adapting a bundle's region model to new labels, and writing it only if it is no worse on held-out patients."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry
from gpudcis.models.adaptation import Adaptation
from gpudcis.models.bundle import ADAPTATION_ROLE, Bundle
from gpudcis.models.serialization import check_output_directory, make_file_names, save_bundle, serialize_arrays
from gpudcis.training.card import render_model_card
from gpudcis.training.correction import ErrorCounts, RegionSet, classify_scores, count_errors, fit_adaptation
from gpudcis.training.folds import assign_patient_folds
from gpudcis.training.regions import UNLABELED
from gpudcis.training.sampling import Sampler, SlideSample
from gpudcis.training.scored_samples import collect_scored_samples

MIN_PATIENT_COUNT = 2
"""The minimum number of patients with a lesion, and with a benign region, for a comparison."""


class ClassWeights(NamedTuple):
    """Factors on the weights of the new labels."""

    lesion: float
    benign: float


CLASS_WEIGHTS = tuple(ClassWeights(*pair) for pair in ((1, 1), (1, 0.5), (1, 0.25), (1, 0.1), (0.25, 1), (0.1, 0.1)))
"""The candidates, which trade missed lesions against false flags. A tie selects the earlier one."""


class Comparison(NamedTuple):
    """The base and the adapted model on the new slides, each patient held out in turn, without augmented copies."""

    base_errors: ErrorCounts
    adapted_errors: ErrorCounts
    patient_count: int
    lesion_count: int
    benign_count: int
    unlabeled_flag_counts: tuple[int, int]
    """The flags of the base and of the adapted model on regions that have no label."""
    seen_slide_count: int
    """The slides that the base model was trained on."""


class AdaptationOutcome(NamedTuple):
    comparison: Comparison
    is_written: bool


class _Dataset(NamedTuple):
    regions: RegionSet
    patients: np.ndarray
    is_augmented: np.ndarray
    previous_regions: RegionSet
    """Those of the base model's own adaptation."""


def adapt_regions(
    sampler: Sampler, entries: Sequence[ManifestEntry], output_directory: Path, base: Bundle
) -> AdaptationOutcome:
    """Adapt `base` to the labels of `entries`, and write it to `output_directory` unless it is worse than `base`.

    The regions of an earlier adaptation of `base` are kept, except those from the slides of `entries`. Raises
    `InputError` if the settings require a new classifier, or if there are too few patients for a comparison.
    """
    _check_settings(sampler, base)
    check_output_directory(output_directory)
    sampler = dataclasses.replace(sampler, settings=sampler.settings.model_copy(update={"analysis": base.analysis}))
    samples = collect_scored_samples(sampler, entries, base)
    dataset = _build_dataset(samples, base.load_region_model().adaptation, sampler.settings.training.augmented_copies)
    _check_patient_counts(dataset)
    training, thresholds = sampler.settings.training, np.array([base.threshold, base.invasive_threshold])
    folds = assign_patient_folds(dataset.patients, dataset.regions.labels, training.folds, training.seed)
    base_classes = _predict_held_out(dataset, None, folds, base.regions.features, thresholds)
    comparisons = {}
    for class_weights in CLASS_WEIGHTS:
        adapted_classes = _predict_held_out(dataset, class_weights, folds, base.regions.features, thresholds)
        comparisons[class_weights] = _compare_classes(dataset, base_classes, adapted_classes, base)
        sampler.report_progress("comparison", len(comparisons) / len(CLASS_WEIGHTS))
    candidates = [weights for weights, comparison in comparisons.items() if _is_acceptable(comparison, weights)]
    if not candidates:
        return AdaptationOutcome(comparisons[CLASS_WEIGHTS[0]], False)
    class_weights = min(candidates, key=lambda weights: comparisons[weights].adapted_errors.cost)
    adaptation = fit_adaptation(_merge_regions(dataset, class_weights), base.regions.features, thresholds)
    record = _build_record(comparisons[class_weights], class_weights, training.data)
    _write_bundle(output_directory, base, serialize_arrays(vars(adaptation)), samples, record)
    return AdaptationOutcome(comparisons[class_weights], True)


def _is_acceptable(comparison: Comparison, class_weights: ClassWeights) -> bool:
    base_errors, errors = comparison.base_errors, comparison.adapted_errors
    # Small enough weights always tie with the base, so reduced weights have to do better than that.
    is_improvement = class_weights == CLASS_WEIGHTS[0] or errors.cost < base_errors.cost
    return is_improvement and not errors.is_worse_than(base_errors, comparison.lesion_count)


def _check_settings(sampler: Sampler, base: Bundle) -> None:
    training = sampler.settings.training
    if conflicts := base.analysis.describe_conflicts(sampler.settings.analysis):
        cause = f"it was trained with other analysis settings ({conflicts})"
    elif base.regions.analysis != base.analysis:
        cause = "its tissue forests and its region classifier were trained with different analysis settings"
    elif names := sorted(training.model_fields_set & {"classifiers", "features", "prior_odds"}):
        cause = f"training.{names[0]} applies only to a new classifier"
    else:
        return
    raise InputError(f"{base.directory}: cannot be adapted, because {cause}; add --from-scratch")


def _build_dataset(samples: Sequence[SlideSample], previous: Adaptation | None, copy_count: int) -> _Dataset:
    region_sets = []
    for sample in samples:
        features, labels, scores = (sample.arrays[name] for name in ("features", "labels", "scores"))
        # A slide has half of the weight, and its augmented copies share the other half.
        weight = 0.5 / copy_count if sample.is_augmented else 0.5 if copy_count else 1.0
        weights, digests = np.full(len(labels), weight), np.full(len(labels), sample.slide_digest)
        region_sets.append(RegionSet(features, labels, weights, digests, scores))
    regions = RegionSet(*map(np.concatenate, zip(*region_sets, strict=True)))
    previous_regions = regions.select_rows(np.zeros(0, int))
    if previous:
        previous_regions = RegionSet(*(getattr(previous, name) for name in RegionSet._fields))
    counts = [len(region_set.labels) for region_set in region_sets]
    patients = np.repeat([sample.entry.patient for sample in samples], counts)
    return _Dataset(regions, patients, np.repeat([sample.is_augmented for sample in samples], counts), previous_regions)


def _check_patient_counts(dataset: _Dataset) -> None:
    for description, classes in (("DCIS or invasive", ("dcis", "invasive")), ("benign", ("benign",))):
        mask = np.isin(dataset.regions.labels, classes) & ~dataset.is_augmented
        if (patient_count := len(set(dataset.patients[mask]))) < MIN_PATIENT_COUNT:
            raise InputError(
                f"regions labelled {description} were found for {patient_count} patient(s), and the comparison with "
                f"the base model needs at least {MIN_PATIENT_COUNT}: label more, including regions that it gets right"
            )


def _merge_regions(dataset: _Dataset, class_weights: ClassWeights | None) -> RegionSet:
    """Return the previous regions, with those of the new slides replaced. `class_weights` of None adds nothing."""
    regions, previous = dataset.regions, dataset.previous_regions
    if class_weights is None:
        return previous
    weights = regions.weights * np.select(
        [regions.labels == UNLABELED, regions.labels == "benign"], [1, class_weights.benign], class_weights.lesion
    )
    retained = previous.select_rows(~np.isin(previous.slide_digests, regions.slide_digests))
    return retained.concatenate(regions._replace(weights=weights))


def _predict_held_out(
    dataset: _Dataset,
    class_weights: ClassWeights | None,
    folds: np.ndarray,
    feature_names: tuple[str, ...],
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return each new region's class under an adaptation that is fitted without the slides of its fold.

    The base model's adaptation is refitted in the same way, because it may already include those slides.
    """
    regions, candidates = dataset.regions, _merge_regions(dataset, class_weights)
    scores = regions.base_scores.copy()
    for fold in np.unique(folds):
        training_regions = candidates.select_rows(
            ~np.isin(candidates.slide_digests, regions.slide_digests[folds == fold])
        )
        if len(training_regions.labels):
            mask = (folds == fold) & ~dataset.is_augmented
            adaptation = fit_adaptation(training_regions, feature_names, thresholds)
            scores[mask] = adaptation.correct_scores(regions.features[mask], scores[mask])
    return classify_scores(scores, thresholds)


def _compare_classes(
    dataset: _Dataset, base_classes: np.ndarray, adapted_classes: np.ndarray, base: Bundle
) -> Comparison:
    mask = ~dataset.is_augmented
    labels, base_classes, adapted_classes = dataset.regions.labels[mask], base_classes[mask], adapted_classes[mask]
    is_unlabeled = labels == UNLABELED
    base_flag_count, flag_count = (
        int((classes[is_unlabeled] != "benign").sum()) for classes in (base_classes, adapted_classes)
    )
    seen_digests = set(dataset.regions.slide_digests) & base.training_slide_digests
    return Comparison(
        count_errors(base_classes, labels),
        count_errors(adapted_classes, labels),
        patient_count=len(set(dataset.patients[mask][~is_unlabeled])),
        lesion_count=int(np.isin(labels, ("dcis", "invasive")).sum()),
        benign_count=int((labels == "benign").sum()),
        unlabeled_flag_counts=(base_flag_count, flag_count),
        seen_slide_count=len(seen_digests - set(dataset.previous_regions.slide_digests)),
    )


def _build_record(comparison: Comparison, class_weights: ClassWeights, data: str) -> dict[str, Any]:
    return {
        "data": data,
        "patients": comparison.patient_count,
        "regions": {"lesions": comparison.lesion_count, "benign": comparison.benign_count},
        "class_weights": class_weights._asdict(),
        "held_out_errors": {"base": comparison.base_errors._asdict(), "adapted": comparison.adapted_errors._asdict()},
    }


def _write_bundle(
    output_directory: Path, base: Bundle, content: bytes, samples: Sequence[SlideSample], record: dict[str, Any]
) -> None:
    """Write a copy of `base` whose adaptation file is `content`, with `record` appended to its `adaptations`."""
    contents = {role: base.read_file(part, role) for part in base.manifest.parts for role in part.files}
    part = base.regions
    regions = part.model_copy(
        update={
            "files": part.files | make_file_names({ADAPTATION_ROLE: content}),
            "slide_digests": tuple(sorted({*part.slide_digests, *(sample.slide_digest for sample in samples)})),
            "record": part.record | {"adaptations": [*part.record.get("adaptations", ()), record]},
        }
    )
    manifest = base.manifest.model_copy(update={"format": 2, "regions": regions})
    save_bundle(output_directory, manifest, contents | {ADAPTATION_ROLE: content}, render_model_card(manifest))
