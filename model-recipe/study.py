"""Measures docs/accuracy.md: `python model-recipe/study.py DATA [STUDY]...`.

The studies are `patients`, `sources`, `adaptation`, `checks` and `invariance`. The first three use the networks that
build.py trained without the measured images. The others use the bundled model.
"""

import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import shapely
from left_out import (
    AnalysedImage,
    analyse_left_out_images,
    collect_left_out_samples,
    fit_classifier_without,
    get_left_out_directory,
    ignore_progress,
)
from PIL import Image
from recipe import (
    CALIBRATION_SPLIT,
    DIAGNOSED_SOURCES,
    TEST_SPLIT,
    create_sampler,
    is_left_out,
    read_source_entries,
    read_training_entries,
)

from gpudcis import Detector
from gpudcis.annotations import read_outlines
from gpudcis.config import Settings
from gpudcis.evaluation.bootstrap import compute_bootstrap_interval
from gpudcis.evaluation.curves import compute_auc_interval, compute_roc_auc
from gpudcis.models.bundle import load_bundle
from gpudcis.models.classifiers import RegionModel
from gpudcis.regions.scoring import ScoredRegions
from gpudcis.training.adaptation import adapt_regions
from gpudcis.training.train import write_region_part

MIN_LESION_UM2 = 30_000
CURVE_THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

type ScoredImage = tuple[AnalysedImage, ScoredRegions]


def format_ratio(scored: Sequence[ScoredImage], count: Callable[..., tuple[float, float]], scale: float = 100) -> str:
    """Return the ratio of the sums of the pairs that `count` gives for each image, with its 95% interval."""
    numerators, denominators = np.array([count(*pair) for pair in scored], float).T

    def compute_ratio(weights: np.ndarray) -> float:
        return scale * (weights @ numerators) / total if (total := weights @ denominators) else math.nan

    patients = [f"{image.source}/{image.entry.patient}" for image, _ in scored]
    interval = compute_bootstrap_interval(compute_ratio, patients)
    interval = np.full(2, math.nan) if interval is None else interval
    ratio = compute_ratio(np.ones(len(scored)))
    return f"{ratio:.3g} ({interval[0]:.3g} to {interval[1]:.3g}) [{numerators.sum():.4g} / {denominators.sum():.4g}]"


def report_lesions(scored: Sequence[ScoredImage], threshold: float) -> None:
    """Print the lesion sensitivity and the false DCIS flags at one threshold."""

    def count_hits(image: AnalysedImage, regions: ScoredRegions) -> tuple[float, float]:
        flags = shapely.union_all(regions.outlines_um[regions.scores[:, 0] >= threshold])
        hits = [flags.intersects(lesion) for lesion in image.lesions if lesion.area > MIN_LESION_UM2]
        return sum(hits), len(hits)

    def count_false_flags(image: AnalysedImage, regions: ScoredRegions) -> tuple[float, float]:
        return (regions.scores[:, 0] >= threshold).sum(), image.tissue_mm2

    sensitivity = format_ratio([pair for pair in scored if pair[0].lesions], count_hits)
    false_flags = format_ratio([pair for pair in scored if pair[0].is_benign], count_false_flags)
    print(f"threshold {threshold}: % of lesions flagged {sensitivity}; false flags per 100 mm² {false_flags}")


def report_dice(scored: Sequence[ScoredImage], threshold: float) -> None:
    """Print the Dice of each image's flagged lesions with the flags that overlap them, averaged over images."""

    def compute_dice(image: AnalysedImage, regions: ScoredRegions) -> tuple[float, float]:
        flags, lesions = regions.outlines_um[regions.scores[:, 0] >= threshold], np.array(image.lesions, object)
        overlaps = shapely.intersects(flags[:, None], lesions)
        if not overlaps.any():
            return 0, 0
        actual, expected = (
            shapely.union_all(flags[overlaps.any(axis=1)]),
            shapely.union_all(lesions[overlaps.any(axis=0)]),
        )
        return 2 * actual.intersection(expected).area / (actual.area + expected.area), 1

    print("Dice", format_ratio([pair for pair in scored if pair[0].lesions], compute_dice, 1))


def report_images(scored: Sequence[ScoredImage], thresholds: tuple[float, float]) -> None:
    """Print the percentage of each source's images of each label that are flagged, and the AUCs of the fields."""
    groups: dict[str, list[ScoredImage]] = {}
    for pair in scored:
        image = pair[0]
        label = "disputed" if image.is_disputed and not image.lesions else image.entry.label or "carcinoma"
        groups.setdefault(f"{image.source}, {label}", []).append(pair)
        if image.is_benign and image.source != "fields":
            groups.setdefault("ducts and patches, benign and normal", []).append(pair)
    for title, group in sorted(groups.items()):
        dcis, invasive, either = (
            format_ratio(group, lambda _, regions, at=at: ((regions.scores >= thresholds)[:, at].any(), 1))
            for at in ([0], [1], [0, 1])
        )
        print(f"{title}: % with any flag {either}; DCIS {dcis}; invasive {invasive}")
    for column, label in enumerate(("dcis", "invasive")):
        fields = [pair for name in (label, "benign", "normal") for pair in groups[f"fields, {name}"]]
        labels = np.array([image.entry.label == label for image, _ in fields])
        scores = np.array([regions.scores[:, column].max(initial=0) for _, regions in fields])
        interval = compute_auc_interval(labels, scores, np.array([image.entry.patient for image, _ in fields]))
        print(f"fields, {label}: AUC {compute_roc_auc(labels, scores):.3f} {np.round(interval or (), 3)}")


def study_patients(data_directory: Path) -> None:
    """The test patients, with the bundled region classifier and thresholds, which were fitted to other patients."""
    models = dict.fromkeys(DIAGNOSED_SOURCES, load_bundle(None).load_region_model())
    report_thresholds(analyse_left_out_images(data_directory, TEST_SPLIT), models)


def study_sources(data_directory: Path) -> None:
    """Each source with a network and a region classifier that were fitted without it."""
    samples = collect_left_out_samples(data_directory, CALIBRATION_SPLIT)
    images = [image for source in DIAGNOSED_SOURCES for image in analyse_left_out_images(data_directory, source)]
    report_thresholds(images, {source: fit_classifier_without(samples, source) for source in DIAGNOSED_SOURCES})


def report_thresholds(images: Sequence[AnalysedImage], models: dict[str, RegionModel]) -> None:
    """Print the curve, and all figures at the bundled thresholds. `models` has each source's classifier."""
    bundle = load_bundle(None)
    for threshold in sorted({*CURVE_THRESHOLDS, bundle.threshold}):
        thresholds = threshold, bundle.invasive_threshold
        scored = [(image, image.score_regions(models[image.source], thresholds)) for image in images]
        report_lesions(scored, threshold)
        if threshold == bundle.threshold:
            report_dice(scored, threshold)
            report_images(scored, thresholds)


def study_adaptation(data_directory: Path) -> None:
    """Adapt a model whose network saw no patch to two thirds of their patients, and measure it on the others."""
    bundled, unfamiliar = load_bundle(None), load_bundle(get_left_out_directory("patches"))
    labeled = [
        entry
        for entry in read_training_entries(data_directory, "patches")
        if not is_left_out(TEST_SPLIT, "patches", entry)
    ]
    tested = [
        entry for entry in read_source_entries(data_directory, "patches") if is_left_out(TEST_SPLIT, "patches", entry)
    ]
    is_benign = np.array([entry.label == "benign" for entry in tested])
    with tempfile.TemporaryDirectory() as base_name, tempfile.TemporaryDirectory() as adapted_name:
        base, adapted, part = Path(base_name), Path(adapted_name), bundled.regions
        write_region_part(base, unfamiliar, part, {role: bundled.read_file(part, role) for role in part.files})
        sampler = replace(create_sampler("regions", ignore_progress), settings=Settings())
        outcome = adapt_regions(sampler, labeled, adapted, load_bundle(base))
        print(f"{len(labeled)} labelled patches; {outcome.comparison}")
        for title, model in [("base", base), ("adapted", adapted)][: 1 + outcome.is_written]:
            detector = Detector(device="cpu", model=model)
            results = (detector.analyse(entry.slide, entry.mpp) for entry in tested)
            is_flagged = np.array([result.flagged or result.invasive_flagged for result in results], bool)
            print(
                f"{title}: {(~is_flagged[~is_benign]).sum()} of {(~is_benign).sum()} carcinoma patches missed; "
                f"{is_flagged[is_benign].sum()} of {is_benign.sum()} benign patches flagged"
            )


def study_checks(data_directory: Path) -> None:
    """The development checks, which nothing is fitted to."""
    detector = Detector(device="cpu")
    for entry in read_source_entries(data_directory, "crops"):
        result = detector.analyse(entry.slide)
        assert entry.annotations and result.slide
        lesions = np.array(read_outlines(entry.annotations, result.slide, detector.settings.labels)["dcis"], object)
        overlaps = shapely.intersects(np.array([region.outline for region in result.regions], object)[:, None], lesions)
        scores = np.array([region.score for region in result.regions])
        lesion_scores, other_scores = (scores[:, None] * overlaps).max(axis=0), scores[~overlaps.any(axis=1)]
        print(
            f"{entry.name}: threshold {result.threshold}; lesions {lesion_scores.round(2)}; "
            f"other regions {other_scores.round(2)}; invasive score {result.invasive_score:.2f}"
        )
    for name in ("biopsy/lobular.tif", "excision/margin.tif"):
        result = detector.analyse(data_directory / name)
        classes = [result.classify(region) for region in result.regions]
        invasive_mm2 = sum(region.area_mm2 for region in result.regions if result.classify(region) == "Invasive")
        print(
            f"{name}: {result.tissue_mm2:.1f} mm² of tissue, {len(classes)} regions; "
            f"{classes.count('DCIS')} DCIS flags (top score {result.score:.2f}); "
            f"{classes.count('Invasive')} invasive flags, {invasive_mm2:.1f} mm² "
            f"(top score {result.invasive_score:.2f}); cautery {result.excluded_mm2['cautery']:.2f} mm²"
        )


def study_invariance(data_directory: Path) -> None:
    """The bundled model on every twelfth field and tile. It was trained on them, so these figures are optimistic."""

    def resample_image(rgb: np.ndarray, mpp: float) -> tuple[np.ndarray, float]:
        interpolation = cv2.INTER_AREA if mpp > 0.5 else cv2.INTER_CUBIC
        return cv2.resize(rgb, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=interpolation), mpp

    transforms: dict[str, Callable[[np.ndarray], tuple[np.ndarray, float]]] = {
        "unchanged": lambda rgb: (rgb, 0.5),
        "turned": lambda rgb: (np.rot90(rgb), 0.5),
        "faded": lambda rgb: (cv2.LUT(rgb, np.rint(255 * (np.arange(256) / 255) ** 0.6).astype(np.uint8)), 0.5),
        "blurred by 1.5 µm": lambda rgb: (cv2.GaussianBlur(rgb, (0, 0), 3), 0.5),
        "0.23 µm/px": lambda rgb: resample_image(rgb, 0.23),
        "0.75 µm/px": lambda rgb: resample_image(rgb, 0.75),
    }
    detector, scores = Detector(device="cpu"), []
    entries = [entry for name in ("fields", "ducts") for entry in read_source_entries(data_directory, name)[::12]]
    with tempfile.NamedTemporaryFile(suffix=".tif") as file:
        for entry in entries:
            for transform in transforms.values():
                rgb, mpp = transform(np.asarray(Image.open(entry.slide)))
                Image.fromarray(rgb).save(file.name)
                scores.append(detector.analyse(file.name, mpp).score)
    matrix = np.array(scores, float).reshape(len(entries), -1)
    for name, changes in list(zip(transforms, np.abs(matrix - matrix[:, :1]).T, strict=True))[1:]:
        print(
            f"{name}: median change {np.nanmedian(changes):.3f}, largest {np.nanmax(changes):.3f}; "
            f"{(changes > 0.1).sum()} of {len(changes)} over 0.1; {np.isnan(changes).sum()} not analysed"
        )


if __name__ == "__main__":
    studies = {
        "patients": study_patients,
        "sources": study_sources,
        "adaptation": study_adaptation,
        "checks": study_checks,
        "invariance": study_invariance,
    }
    for study_name in sys.argv[2:] or studies:
        print(f"# {study_name}")
        studies[study_name](Path(sys.argv[1]))
