"""Computing the metrics from slide comparisons."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudcis.evaluation import schema
from gpudcis.evaluation.bootstrap import BOOTSTRAP_DRAW_COUNT, compute_bootstrap_interval, widen_degenerate_interval
from gpudcis.evaluation.curves import FrocCurve, RocCurve
from gpudcis.evaluation.matching import SlideComparison
from gpudcis.manifest import LABELS

FALSE_POSITIVE_RATES = (0.5, 1, 2, 3, 4)

type Slides = list[SlideComparison]
type EstimateFields = dict[str, Any]
"""A metric and its interval, keyed `name` and `name_ci95`."""


def build_evaluation_record(slides: Slides) -> schema.EvaluationRecord:
    """Return the content of metrics.json for all `slides` of a manifest."""
    training = [slide for slide in slides if slide.in_training_set]
    training_patients = set(_get_patients(training))
    slides = [slide for slide in slides if not slide.in_training_set]
    analysed = [slide for slide in slides if slide.is_analysed]
    statuses, labels = Counter(slide.status for slide in slides), Counter(slide.label for slide in analysed)
    statuses["total"] = len(slides)
    return schema.EvaluationRecord(
        **dict(compute_metrics(analysed)),
        format=schema.FORMAT_VERSION,
        slides=schema.SlideCounts(**{status: statuses[status] for status in schema.SlideCounts.model_fields}),
        not_analysed=[
            schema.UnanalysedSlide(slide=slide.entry.name, label=slide.label, status=slide.status, error=slide.error)
            for slide in slides
            if not slide.is_analysed
        ],
        labels={**{label: labels[label] for label in LABELS}, "unlabelled": labels[None]},
        patients=_count_patients(analysed),
        bootstrap_draws=BOOTSTRAP_DRAW_COUNT,
        models=sorted({slide.model_digest for slide in analysed if slide.model_digest}),
        thresholds=sorted({slide.threshold for slide in analysed if slide.threshold is not None}),
        not_analysed_as_errors=compute_metrics(slides) if len(analysed) < len(slides) else None,
        training_slides=[slide.entry.name for slide in training],
        training_patient_slides=[slide.entry.name for slide in slides if slide.entry.patient in training_patients],
        unchecked_slides=sum(slide.in_training_set is None for slide in analysed),
        ignored_regions=sum(slide.ignored_region_count for slide in analysed),
    )


def compute_metrics(slides: Slides) -> schema.Metrics:
    """Return every metric over `slides`, with bootstrap intervals over their patients."""
    dcis = [slide for slide in slides if slide.label == "dcis"]
    negative = [slide for slide in slides if slide.is_negative]
    outlined = [slide for slide in dcis if slide.lesions]
    roc = RocCurve([not slide.is_negative for slide in dcis + negative], [slide.score for slide in dcis + negative])
    return schema.Metrics(
        **_estimate_auc(dcis, negative, roc),
        **_estimate_mean("sensitivity", dcis, lambda slide: slide.flagged),
        **_estimate_mean("specificity", negative, lambda slide: not slide.flagged),
        **_estimate_mean("false_positives_per_slide", negative, lambda slide: slide.flag_count),
        lesions=_compute_lesion_metrics(outlined),
        epithelium=_compute_epithelium_metrics([slide for slide in slides if slide.epithelium_overlap]),
        invasive=_compute_invasive_metrics([slide for slide in slides if slide.label == "invasive"], negative),
        lesion_froc=_compute_froc(outlined, negative, lambda slide: [lesion.score for lesion in slide.lesions]),
        slide_froc=_compute_froc(dcis, negative, lambda slide: [slide.top_region_score]),
        roc=_build_points(schema.RocPoints, roc.compute_points()) if dcis and negative else None,
    )


def _compute_lesion_metrics(outlined: Slides) -> schema.LesionMetrics:
    return schema.LesionMetrics(
        count=sum(len(slide.lesions) for slide in outlined),
        found=sum(slide.detected_lesion_count for slide in outlined),
        flags_outside=sum(slide.unmatched_flag_count for slide in outlined),
        **_estimate_ratio("sensitivity", outlined, lambda slide: (slide.detected_lesion_count, len(slide.lesions))),
        **_estimate_mean("dice", outlined, lambda slide: slide.lesion_dice),
    )


def _compute_epithelium_metrics(masked: Slides) -> schema.EpitheliumMetrics:
    return schema.EpitheliumMetrics(
        slides=len(masked),
        **_estimate_ratio("dice", masked, lambda slide: slide.epithelium_overlap or (0, 0)),
        **_estimate_mean("mean_dice", masked, lambda slide: slide.epithelium_dice),
    )


def _compute_invasive_metrics(invasive: Slides, negative: Slides) -> schema.InvasiveMetrics:
    slides = invasive + negative
    roc = RocCurve([not slide.is_negative for slide in slides], [slide.invasive_score for slide in slides])
    return schema.InvasiveMetrics(
        slides=len(invasive),
        **_estimate_auc(invasive, negative, roc),
        **_estimate_mean("sensitivity", invasive, lambda slide: slide.invasive_flagged),
        **_estimate_mean("specificity", negative, lambda slide: not slide.invasive_flagged),
        **_estimate_mean("flagged_as_dcis", invasive, lambda slide: slide.flagged),
        **_estimate_mean("flagged_at_all", invasive, lambda slide: slide.any_flagged),
    )


def _compute_froc(
    positive: Slides, negative: Slides, get_target_scores: Callable[[SlideComparison], list[float]]
) -> schema.FrocMetrics | None:
    if not positive or not negative:
        return None
    slides = positive + negative
    froc = FrocCurve(
        [[] if slide.is_negative else get_target_scores(slide) for slide in slides],
        [slide.region_scores for slide in slides],
        [slide.is_negative for slide in slides],
    )
    intervals = compute_bootstrap_interval(
        lambda weights: froc.compute_sensitivities(FALSE_POSITIVE_RATES, weights), _get_patients(slides)
    )
    if intervals is not None:
        intervals = np.array([widen_degenerate_interval(each, _count_patients(positive)) for each in intervals])
    keys = [f"{rate:g}" for rate in FALSE_POSITIVE_RATES]
    return schema.FrocMetrics(
        sensitivity=dict(zip(keys, froc.compute_sensitivities(FALSE_POSITIVE_RATES).tolist(), strict=True)),
        sensitivity_ci95=dict.fromkeys(keys) if intervals is None else dict(zip(keys, intervals.tolist(), strict=True)),
        curve=_build_points(schema.FrocPoints, froc.compute_points()),
    )


def _estimate_mean(name: str, slides: Slides, get_value: Callable[[SlideComparison], float | None]) -> EstimateFields:
    """Estimate the mean over the slides whose value is not None."""
    slides = [slide for slide in slides if get_value(slide) is not None]
    return _estimate_ratio(name, slides, lambda slide: (get_value(slide) or 0, 1))


def _estimate_ratio(
    name: str, slides: Slides, get_terms: Callable[[SlideComparison], tuple[float, float]]
) -> EstimateFields:
    """Estimate the sum of the slides' numerators divided by the sum of their denominators."""
    terms = np.array([get_terms(slide) for slide in slides], dtype=float).reshape(-1, 2)

    def compute_ratio(weights: np.ndarray) -> float:
        numerator, denominator = weights @ terms
        return numerator / denominator if denominator else math.nan

    return _estimate_statistic(name, slides, compute_ratio, _count_patients(slides))


def _estimate_auc(positive: Slides, negative: Slides, roc: RocCurve) -> EstimateFields:
    independent_pair_count = min(_count_patients(positive), _count_patients(negative))
    return _estimate_statistic("auc", positive + negative, roc.compute_auc, independent_pair_count)


def _estimate_statistic(
    name: str, slides: Slides, statistic: Callable[[np.ndarray], float], trial_count: int
) -> EstimateFields:
    """`trial_count` is the number of independent observations, which bounds an estimate of 0 or 1."""
    value = float(statistic(np.ones(len(slides))))
    if math.isnan(value):
        return {name: None, f"{name}_ci95": None}
    interval = compute_bootstrap_interval(statistic, _get_patients(slides))
    # One false positive on every slide is a count that happens to equal 1, and not a proportion at its limit.
    if interval is not None and (name != "false_positives_per_slide" or value == 0):
        interval = widen_degenerate_interval(interval, trial_count)
    return {name: value, f"{name}_ci95": None if interval is None else interval.tolist()}


def _count_patients(slides: Slides) -> int:
    return len(set(_get_patients(slides)))


def _get_patients(slides: Slides) -> list[str]:
    return [slide.entry.patient for slide in slides]


def _build_points[Points: (schema.RocPoints, schema.FrocPoints)](
    model: type[Points], columns: Sequence[np.ndarray]
) -> Points:
    return model(**{name: column.tolist() for name, column in zip(model.model_fields, columns, strict=True)})
