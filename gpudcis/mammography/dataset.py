"""The labelled dataset, its patient-grouped folds and its feature scaling."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpudcis.errors import InputError
from gpudcis.mammography import records
from gpudcis.mammography.descriptors.registry import get_variant
from gpudcis.mammography.features import check_feature_format
from gpudcis.utils.tables import Row


class Samples(NamedTuple):
    values: np.ndarray  # float64 [rows, features]
    malignant: np.ndarray  # bool [rows]
    patients: np.ndarray  # int [rows]: patient indices

    def select_rows(self, rows: np.ndarray) -> "Samples":
        """Return the samples that `rows`, a mask or indices, selects."""
        return Samples(self.values[rows], self.malignant[rows], self.patients[rows])

    def select_columns(self, columns: list[int]) -> "Samples":
        """Return the samples with only the features at the indices `columns`."""
        return self._replace(values=self.values[:, columns])


def assign_patient_folds(samples: Samples, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold index. Every fold has both classes if each class has `fold_count` patients."""
    _, patient = np.unique(samples.patients, return_inverse=True)
    malignant_fractions = np.bincount(patient, samples.malignant) / np.bincount(patient)
    # Round-robin over the patients in order: benign, then mixed, then malignant.
    order = np.lexsort((rng.random(len(malignant_fractions)), malignant_fractions))
    fold = np.empty(len(order), np.int64)
    fold[order] = (np.arange(len(order)) + rng.integers(fold_count)) % fold_count
    return fold[patient]


class Scaling(NamedTuple):
    """Min-max scaling to 0..1. A missing value becomes the training mean; a constant feature becomes 0."""

    low: np.ndarray
    factor: np.ndarray
    fill: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scaling":
        is_known = ~np.isnan(values)
        fill = np.where(is_known, values, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
        low = np.nan_to_num(np.fmin.reduce(values))
        extent = np.nan_to_num(np.fmax.reduce(values)) - low
        return cls(low, np.divide(1, extent, out=np.zeros_like(extent), where=extent > 0), fill)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray((np.where(np.isnan(values), self.fill, values) - self.low) * self.factor)


def split_and_scale(samples: Samples, test_mask: np.ndarray) -> tuple[Samples, Samples]:
    """Return the training and the test samples, both scaled by the range of the training samples."""
    values = Scaling.fit(samples.values[~test_mask]).apply(samples.values)
    scaled = samples._replace(values=values)
    return scaled.select_rows(~test_mask), scaled.select_rows(test_mask)


CLINICAL = "clinical"
CLINICAL_SUFFIX = "+clinical"
MIN_PATIENTS = 5  # of each class, so that each of five folds has one
_BCDR_PREFIXES = {
    "bcdr_intensity": ("i_",),
    "bcdr_shape": ("s_",),
    "bcdr_texture": ("t_",),
    "bcdr_all": ("i_", "s_", "t_"),
}


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    columns: list[str]
    samples: Samples
    views: np.ndarray  # CC, MLO or ''
    feature_sets: dict[str, dict[str, list[int]]]  # the column indices of each variant of each set
    non_mass_count: int  # rows that were excluded because they are not masses

    def check_classes(self, row_indices: np.ndarray, description: str) -> None:
        """Raise `InputError` unless the rows at `row_indices` have `MIN_PATIENTS` patients of each class."""
        samples = self.samples.select_rows(row_indices)
        benign, malignant = (len(set(samples.patients[samples.malignant == label])) for label in (False, True))
        if min(benign, malignant) < MIN_PATIENTS:
            first, last = self.rows[row_indices[0]], self.rows[row_indices[-1]]
            raise InputError(
                f"{first.path}, line {first.line} to line {last.line}: {description} have {benign} benign and "
                f"{malignant} malignant patients; each class needs at least {MIN_PATIENTS}"
            )


def read_dataset(path: Path, subset: str | None = None, all_lesions: bool = False) -> Dataset:
    """Read the labelled descriptor table at `path`: its masses, or every lesion if `all_lesions`.

    Raises `InputError` for an invalid row, too few patients, or several subsets when `subset` is None.
    """
    all_rows = records.read_rows(path, subset)
    if len(subsets := records.list_subsets(all_rows)) > 1:
        raise InputError(f"{path}: mixes the subsets {', '.join(subsets)}; choose one with --subset")
    for row in all_rows:
        check_feature_format(row)
        if not records.parse_label(row):
            raise row.make_error("no label; write benign or malignant in the column label or classification")
    rows = [row for row in all_rows if all_lesions or records.is_mass(row)]
    if not rows:
        raise InputError(f"{path}: no row is a mass (mammography_nodule is 0 throughout); use --all-lesions")
    descriptors = _group_descriptor_columns(list(rows[0]))
    clinical = [
        name
        for name in records.CLINICAL_COLUMNS
        if not np.isnan([records.parse_value(row, name) for row in rows]).all()
    ]
    if not descriptors and ("file" in rows[0] or "image_filename" in rows[0] or not clinical):
        raise InputError(f"{path}: has no descriptor columns; make them with `gpudcis mammo features`")
    descriptor_columns = dict.fromkeys(
        name for sets in descriptors.values() for names in sets.values() for name in names
    )
    columns = [*clinical, *descriptor_columns]
    samples = Samples(
        np.array([[records.parse_value(row, column) for column in columns] for row in rows]),
        np.array([records.parse_label(row) == "malignant" for row in rows]),
        np.unique([row["patient_id"].casefold() for row in rows], return_inverse=True)[1],
    )
    if descriptor_columns and (is_empty_row := np.isnan(samples.values[:, len(clinical) :]).all(axis=1)).any():
        raise rows[is_empty_row.argmax()].make_error("every descriptor is empty; fill the row in, or remove it")
    views, feature_sets = (
        np.array([records.parse_view(row) for row in rows]),
        _build_feature_sets(descriptors, clinical, columns),
    )
    dataset = Dataset(rows, columns, samples, views, feature_sets, len(all_rows) - len(rows))
    dataset.check_classes(np.arange(len(rows)), "the lesions")
    return dataset


def _group_descriptor_columns(columns: list[str]) -> dict[str, dict[str, list[str]]]:
    groups: dict[str, dict[str, list[str]]] = {}
    for column in sorted(columns):  # so that the order of a table's columns changes no result
        if variant := get_variant(column):
            descriptor, _, parameters = variant.partition(".")
            groups.setdefault(descriptor, {}).setdefault(parameters, []).append(column)
        for group, prefixes in _BCDR_PREFIXES.items():
            if column.startswith(prefixes):
                groups.setdefault(group, {}).setdefault("", []).append(column)
    return groups


def _build_feature_sets(
    descriptors: dict[str, dict[str, list[str]]], clinical: list[str], columns: list[str]
) -> dict[str, dict[str, list[int]]]:
    column_names = dict(descriptors)
    if clinical:
        column_names[CLINICAL] = {"": clinical}
        for name, variants in descriptors.items():
            column_names[name + CLINICAL_SUFFIX] = {variant: clinical + names for variant, names in variants.items()}
    index_by_column = {column: i for i, column in enumerate(columns)}
    return {
        name: {variant: [index_by_column[column] for column in names] for variant, names in variants.items()}
        for name, variants in column_names.items()
    }
