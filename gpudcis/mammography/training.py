"""Choose a descriptor and a classifier by cross-validation, and fit them to a whole table."""

import hashlib
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from gpudcis.errors import InputError
from gpudcis.mammography import records
from gpudcis.mammography.bundle import Bundle, ColumnScaling, ModelManifest
from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.classifiers.serialization import fit_and_serialize
from gpudcis.mammography.dataset import CLINICAL, Dataset, Scaling
from gpudcis.mammography.process_pool import ProcessPool
from gpudcis.mammography.protocol import tune_classifiers


def train_model(
    dataset: Dataset,
    output_directory: Path,
    pool: ProcessPool,
    features: str | None = None,
    classifier: str | None = None,
    seed: int = 0,
) -> ModelManifest:
    """Fit and save a model. A `features` or `classifier` of None is selected by cross-validation.

    Raises `InputError` if `output_directory` is not empty, a name is unknown, or the model is no better than chance.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory}: is not empty; name a new or empty directory for the model")
    classifiers = _select_names(classifier, list(CLASSIFIERS), "classifier")
    if classifier is None:
        classifiers.remove("knn")  # It stores the training rows, with their clinical data, so it must be requested.
    candidates = [
        (name, variant, columns)
        for name in _select_names(features, list(dataset.feature_sets), "feature set")
        for variant, columns in dataset.feature_sets[name].items()
    ]
    tasks = [(dataset.samples.select_columns(columns), classifiers, seed) for *_, columns in candidates]
    results = [max(trials, key=lambda trial: trial.auc) for trials in pool.map(tune_classifiers, tasks)]
    best, (name, variant, columns) = max(zip(results, candidates, strict=True), key=lambda pair: pair[0].auc)
    samples = dataset.samples.select_columns(columns)
    slope, intercept = _fit_platt_scaling(best.scores, samples.malignant)
    if slope <= 0:
        raise InputError(
            f"{dataset.rows[0].path}: {name} with {best.classifier} does no better than chance; try other features"
        )
    scaling = Scaling.fit(samples.values)
    content = fit_and_serialize(
        best.classifier, best.parameter, samples._replace(values=scaling.apply(samples.values)), seed
    )
    bit_depths = {int(bits) for row in dataset.rows if (bits := row.parse_number("bits"))}
    manifest = ModelManifest(
        format=1,
        kind="mammography",
        features=name,
        variant=variant,
        classifier=best.classifier,  # type: ignore[arg-type]
        parameter=best.parameter,
        tuning_auc=best.auc,
        images=len(dataset.rows),
        malignant=int(samples.malignant.sum()),
        masses_only=all(map(records.is_mass, dataset.rows)),
        bits=[] if name == CLINICAL else sorted(bit_depths),
        slope=slope,
        intercept=intercept,
        sha256=hashlib.sha256(content).hexdigest(),
        columns=[
            ColumnScaling(name=dataset.columns[column], low=low, factor=factor)
            for column, low, factor in zip(columns, scaling.low, scaling.factor, strict=True)
        ],
    )
    Bundle(manifest, content).save(output_directory)
    return manifest


def _select_names(name: str | None, valid_names: list[str], description: str) -> list[str]:
    if name is not None and name.lower() not in valid_names:
        raise InputError(f"no {description} named {name!r}; choose from {', '.join(valid_names)}")
    return valid_names if name is None else [name.lower()]


def _fit_platt_scaling(scores: np.ndarray, malignant: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept of a logistic regression on the out-of-fold `scores`."""
    deviation = scores.std() or 1.0
    curve = LogisticRegression().fit(scores[:, None] / deviation, malignant)
    return float(curve.coef_[0, 0] / deviation), float(curve.intercept_[0])
