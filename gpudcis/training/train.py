"""Training one part of a bundle, and copying the other parts from a base bundle."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpudcis.config.analysis import DUCT_AND_REGION_SETTINGS
from gpudcis.config.training import PIXEL_FEATURE_SETS
from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry
from gpudcis.models.bundle import NETWORK_ROLE, Bundle, BundleManifest, BundlePart, RegionPart, TissuePart
from gpudcis.models.serialization import (
    FileContents,
    check_output_directory,
    make_file_names,
    save_bundle,
    serialize_classifiers,
)
from gpudcis.pipeline.model_loader import load_tissue_model
from gpudcis.regions.feature_sets import list_feature_names
from gpudcis.regions.network_features import NETWORK_FEATURE_NAMES
from gpudcis.tissue.features import FINE_FEATURE_NAMES, MIDDLE_FEATURE_NAMES
from gpudcis.training.augmentation import IDENTITY
from gpudcis.training.cache import Arrays
from gpudcis.training.card import render_model_card
from gpudcis.training.network.labels import extract_network_samples
from gpudcis.training.regions import extract_region_samples, fit_regions
from gpudcis.training.sampling import AugmentationFactory, Sampler, SlideSample
from gpudcis.training.tissue import extract_tissue_samples, fit_tissue


def collect_tissue_samples(sampler: Sampler, entries: Sequence[ManifestEntry]) -> list[SlideSample]:
    """Extract superpixels from the `entries` that have a mask or annotations. Raises `InputError` if none has."""
    labeled_entries = [entry for entry in entries if entry.mask or entry.annotations]
    if not labeled_entries:
        raise InputError("no slide of the manifest has a mask or annotations, which `train tissue` requires")
    extractor = partial(extract_tissue_samples, sampler.settings)
    return sampler.collect_samples(labeled_entries, extractor, ["tissue", FINE_FEATURE_NAMES])


def collect_region_samples(
    sampler: Sampler,
    entries: Sequence[ManifestEntry],
    base: Bundle,
    create_augmentations: AugmentationFactory | None = None,
    feature_names: tuple[str, ...] | None = None,
) -> list[SlideSample]:
    """Extract regions, with the tissue model of `base`, from the `entries` that have a label or annotations.

    The features are `feature_names`, or those of `base` for None.
    """
    labeled_entries = [entry for entry in entries if entry.label or entry.annotations]
    if not labeled_entries:
        raise InputError("no slide of the manifest has a label or annotations, which `train regions` requires")
    feature_names, network = feature_names or base.regions.features, base.manifest.network
    extractor = partial(extract_region_samples, sampler.settings, load_tissue_model(base), feature_names)
    extractor_key = ["regions", feature_names, base.manifest.tissue.files, network and network.files]
    return sampler.collect_samples(labeled_entries, extractor, extractor_key, create_augmentations)


def train_tissue(
    sampler: Sampler, entries: Sequence[ManifestEntry], output_directory: Path, base: Bundle | None
) -> BundleManifest:
    """Fit the tissue forests, and write them to `output_directory` with the other parts of `base`."""
    check_output_directory(output_directory)
    sampler = _inherit_analysis_settings(sampler, base) if base else sampler
    regions, network = (base.manifest.regions, base.manifest.network) if base else (None, None)
    base_contents = _read_part_files(base, regions, network) if base else {}
    samples = collect_tissue_samples(sampler, entries)

    def fit_part() -> tuple[TissuePart, FileContents]:
        model = fit_tissue(sampler, samples)
        contents = {"middle": model.middle.to_bytes(), "fine": model.fine.to_bytes()}
        return TissuePart(
            analysis=sampler.settings.analysis,
            record=_build_record(sampler, samples, {"augmented_copies", "seed"}),
            files=make_file_names(contents),
            slide_digests=_list_slide_digests(samples),
            classes=model.classes,  # type: ignore[arg-type]
            middle_features=MIDDLE_FEATURE_NAMES,
            fine_features=FINE_FEATURE_NAMES,
        ), contents

    tissue, contents = _fit_with_cache(sampler, samples, None, TissuePart, fit_part)
    manifest = BundleManifest(tissue=tissue, regions=regions, network=network)
    return _write_bundle(output_directory, manifest, base_contents | contents)


def train_network(
    sampler: Sampler, entries: Sequence[ManifestEntry], output_directory: Path, base: Bundle
) -> BundleManifest:
    """Fit the tissue network, and write it to `output_directory` with the other parts of `base`.

    Raises `InputError` if PyTorch is not installed, or if the settings conflict with those of the tissue forests.
    """
    try:
        from gpudcis.training.network.fitting import fit_network
    except ModuleNotFoundError as error:
        raise InputError(f"`train network` needs {error.name}: install the `network` extra") from error
    _check_tissue_settings(sampler, base)
    check_output_directory(output_directory)
    sampler, tissue, regions = _inherit_analysis_settings(sampler, base), base.manifest.tissue, base.manifest.regions
    base_contents = _read_part_files(base, tissue, regions)
    extractor = partial(extract_network_samples, sampler.settings, load_tissue_model(base))
    labeled_entries = [entry for entry in entries if entry.label or entry.annotations]
    samples = sampler.collect_samples(labeled_entries, extractor, ["network", tissue.files], lambda _: [IDENTITY])

    def fit_part() -> tuple[BundlePart, FileContents]:
        contents = {NETWORK_ROLE: fit_network(sampler, samples).to_bytes()}
        return BundlePart(
            analysis=sampler.settings.analysis,
            record=_build_record(sampler, samples, {"network_steps", "seed"}),
            files=make_file_names(contents),
            slide_digests=_list_slide_digests(samples),
        ), contents

    network, contents = _fit_with_cache(sampler, samples, None, BundlePart, fit_part)
    manifest = BundleManifest(tissue=tissue, regions=regions, network=network)
    return _write_bundle(output_directory, manifest, base_contents | contents)


def train_regions(
    sampler: Sampler, entries: Sequence[ManifestEntry], output_directory: Path, base: Bundle
) -> BundleManifest:
    """Fit the region classifier, and write it to `output_directory` with the tissue forests of `base`.

    The network of `base` is kept only if `training.features` uses it. Raises `InputError` if it is needed but absent,
    or if the settings conflict with those of the tissue forests.
    """
    _check_tissue_settings(sampler, base)
    sampler, base = _resolve_feature_sets(_inherit_analysis_settings(sampler, base), base)
    check_output_directory(output_directory)
    feature_names = _select_feature_names(sampler, base)
    samples = collect_region_samples(sampler, entries, base, feature_names=feature_names)
    regions, contents = fit_region_part(sampler, samples, base)
    return write_region_part(output_directory, base, regions, contents)


def fit_region_part(sampler: Sampler, samples: Sequence[SlideSample], base: Bundle) -> tuple[RegionPart, FileContents]:
    """Fit the region classifier to `samples`, through the cache. `base` supplies a class pair that they lack."""
    base_part, feature_names = base.manifest.regions, _select_feature_names(sampler, base)
    has_fallback = (
        base_part and base_part.features == feature_names and not base_part.record.get("without_invasive_class")
    )

    def fit_part() -> tuple[RegionPart, FileContents]:
        fit = fit_regions(sampler, samples, feature_names, base.load_region_model() if has_fallback else None)
        setting_names = {"augmented_copies", "classifiers", "features", "prior_odds", "folds", "seed"}
        record = _build_record(sampler, samples, setting_names)
        inherited_digests: tuple[str, ...] = ()
        if base_part and fit.record["kept_from_base"]:
            inherited_digests = base_part.slide_digests
            base_data = base_part.record.get("data", "")
            record["data"] += f"\n\nThe invasive classifiers are the base model's. Its data:\n\n{base_data}"
        contents = serialize_classifiers(fit.model.classifiers)
        return RegionPart(
            analysis=sampler.settings.analysis,
            record=record | fit.record,
            files=make_file_names(contents),
            slide_digests=_list_slide_digests(samples, *inherited_digests),
            features=feature_names,
            threshold=fit.threshold,
            invasive_threshold=fit.invasive_threshold or (base_part.invasive_threshold if base_part else 0.5),
        ), contents

    return _fit_with_cache(sampler, samples, base_part and base_part.files, RegionPart, fit_part)


def write_region_part(
    output_directory: Path, base: Bundle, regions: RegionPart, contents: FileContents
) -> BundleManifest:
    """Write `regions` and its `contents` to `output_directory`, with the other parts of `base`."""
    tissue, network = base.manifest.tissue, base.manifest.network
    manifest = BundleManifest(tissue=tissue, regions=regions, network=network)
    return _write_bundle(output_directory, manifest, _read_part_files(base, tissue, network) | contents)


def _check_tissue_settings(sampler: Sampler, base: Bundle) -> None:
    if conflicts := base.analysis.describe_conflicts(sampler.settings.analysis, ignored_keys=DUCT_AND_REGION_SETTINGS):
        raise InputError(
            f"{base.directory}: its tissue forests were trained with other settings ({conflicts}); "
            "first run `gpudcis train tissue` with this --config, and give its output as --model"
        )


def _resolve_feature_sets(sampler: Sampler, base: Bundle) -> tuple[Sampler, Bundle]:
    """Return `sampler` with feature sets that `base` can compute, and `base` without a network that they do not use."""
    settings, training = sampler.settings, sampler.settings.training
    if "network" not in training.features:
        return sampler, dataclasses.replace(base, manifest=base.manifest.model_copy(update={"network": None}))
    if base.manifest.network:
        return sampler, base
    if "features" in training.model_fields_set:
        raise InputError(f"{base.directory}: training.features needs a network; first run `gpudcis train network`")
    training = training.model_copy(update={"features": PIXEL_FEATURE_SETS})
    return dataclasses.replace(sampler, settings=settings.model_copy(update={"training": training})), base


def _select_feature_names(sampler: Sampler, base: Bundle) -> tuple[str, ...]:
    """Prefer the features of `base` if they include the requested ones, so that its classifiers can be copied."""
    names, base_part = list_feature_names(sampler.settings.training.features), base.manifest.regions
    is_computable = base_part and (base.manifest.network or NETWORK_FEATURE_NAMES[0] not in base_part.features)
    return base_part.features if base_part and is_computable and set(names) <= set(base_part.features) else names


def _inherit_analysis_settings(sampler: Sampler, base: Bundle) -> Sampler:
    analysis = base.analysis.apply_overrides(sampler.settings.analysis)
    return dataclasses.replace(sampler, settings=sampler.settings.model_copy(update={"analysis": analysis}))


def _read_part_files(bundle: Bundle, *parts: BundlePart | None) -> FileContents:
    return {role: bundle.read_file(part, role) for part in parts if part for role in part.files}


def _fit_with_cache[Part: BundlePart](
    sampler: Sampler,
    samples: Sequence[SlideSample],
    base_key: object,
    part_type: type[Part],
    fit_part: Callable[[], tuple[Part, FileContents]],
) -> tuple[Part, FileContents]:
    """Return the result of `fit_part`, cached by the samples, the training settings, the device and `base_key`."""

    def fit_to_arrays() -> Arrays:
        part, contents = fit_part()
        files = {role: np.frombuffer(content, np.uint8) for role, content in contents.items()}
        return files | {"part": np.array(part.model_dump_json())}

    cache, sample_keys = sampler.cache, [(sample.cache_key, sample.entry.patient) for sample in samples]
    key = cache.compute_key(sample_keys, base_key, sampler.settings.training.model_dump(), sampler.device.name)
    arrays = cache.get_or_compute(key, fit_to_arrays)
    part = part_type.model_validate_json(str(arrays["part"]))
    return part, {role: arrays[role].tobytes() for role in part.files}


def _list_slide_digests(samples: Sequence[SlideSample], *other_digests: str) -> tuple[str, ...]:
    return tuple(sorted({sample.slide_digest for sample in samples}.union(other_digests)))


def _build_record(sampler: Sampler, samples: Sequence[SlideSample], setting_names: set[str]) -> dict[str, Any]:
    """Record counts only: bundles are shared, so they must not contain slide names or patient identifiers."""
    entries, training = [sample.entry for sample in samples if not sample.is_augmented], sampler.settings.training
    return {
        "data": training.data,
        "slides": dict(sorted(Counter(entry.label or "unlabelled" for entry in entries).items())),
        "patients": len({entry.patient for entry in entries}),
        "device": sampler.device.name,
        "training": training.model_dump(mode="json", include=setting_names),
    }


def _write_bundle(output_directory: Path, manifest: BundleManifest, contents: FileContents) -> BundleManifest:
    save_bundle(output_directory, manifest, contents, render_model_card(manifest))
    return manifest
