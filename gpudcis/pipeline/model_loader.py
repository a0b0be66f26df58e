"""Loading a model bundle, and checking it against this version's features and the user's settings."""

from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache, cached

from gpudcis.config import Settings
from gpudcis.errors import InputError
from gpudcis.models.bundle import Bundle, load_bundle
from gpudcis.models.classifiers import RegionModel, TissueModel
from gpudcis.regions.feature_sets import FEATURE_NAMES
from gpudcis.regions.pooling import PIXEL_FEATURE_NAMES
from gpudcis.tissue.features import FINE_FEATURE_NAMES, MIDDLE_FEATURE_NAMES


@dataclass(frozen=True)
class LoadedModel:
    """A bundle with its classifiers in memory, and the warnings that every result from it carries."""

    bundle: Bundle
    tissue: TissueModel
    regions: RegionModel
    warnings: tuple[str, ...]


def load_model(directory: Path | str | None, settings: Settings) -> tuple[LoadedModel, Settings]:
    """Return the model in `directory` (None for the bundled one) and `settings` with the model's analysis settings.

    Raises `InputError` if the bundle is invalid, needs other features or conflicts with `settings`. The last model is
    cached.
    """
    bundle = load_bundle(directory)
    trained_analysis = bundle.analysis
    if conflicts := trained_analysis.describe_conflicts(settings.analysis):
        raise InputError(
            f"{bundle.directory}: the model was trained with other analysis settings ({conflicts}); "
            "train one with this --config and give it as --model, or remove those settings"
        )
    return _load_classifiers(bundle), settings.model_copy(update={"analysis": trained_analysis})


@cached(LRUCache(maxsize=1), key=lambda bundle: bundle.digest)
def _load_classifiers(bundle: Bundle) -> LoadedModel:
    names, available_names = bundle.regions.features, FEATURE_NAMES if bundle.manifest.network else PIXEL_FEATURE_NAMES
    _check_features(bundle, names, tuple(filter(set(names).__contains__, available_names)))
    stale = bundle.regions.analysis != bundle.analysis
    warning = "The model's region classifier was trained with other analysis settings: train it --from-scratch."
    warnings = (warning,) * stale
    if bundle.regions.record.get("without_invasive_class"):
        warnings += ("The model was trained without invasive carcinoma: it never flags it, and may take it for DCIS.",)
    return LoadedModel(bundle, load_tissue_model(bundle), bundle.load_region_model(), warnings)


def load_tissue_model(bundle: Bundle) -> TissueModel:
    """Return the bundle's tissue classifiers. Raises `InputError` if they need other features."""
    tissue = bundle.manifest.tissue
    _check_features(bundle, tissue.middle_features + tissue.fine_features, MIDDLE_FEATURE_NAMES + FINE_FEATURE_NAMES)
    return bundle.load_tissue_model()


def _check_features(bundle: Bundle, expected: tuple[str, ...], available: tuple[str, ...]) -> None:
    if expected != available:
        missing, unexpected = sorted({*available} - {*expected}), sorted({*expected} - {*available})
        raise InputError(
            f"{bundle.directory}: feature mismatch in bundle.json: missing {missing[:3]}, unexpected {unexpected[:3]}; "
            "train the model again"
        )
