"""A trained mammography model on disk: `model.json` and the classifier file. Neither contains code."""

import hashlib
import lzma
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from scipy.special import expit
from treelite import TreeliteError

from gpudcis.errors import InputError
from gpudcis.mammography.classifiers.serialization import predict_from_serialized
from gpudcis.mammography.dataset import Scaling
from gpudcis.mammography.outputs import open_output_file

MANIFEST_FILE_NAME = "model.json"


class ColumnScaling(BaseModel):
    """One input column, which is scaled as (value - `low`) × `factor`."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    low: float
    factor: float


class ModelManifest(BaseModel):
    """The content of `model.json`."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1]
    kind: Literal["mammography"]
    features: str
    variant: str
    classifier: Literal["svm", "forest", "lmt", "knn", "bayes"]
    parameter: float
    tuning_auc: float
    images: int
    malignant: int
    masses_only: bool
    bits: list[int]  # bit depths of the training images; empty if unknown or if the model uses no image features
    slope: float  # with the intercept, turns the classifier's score into log odds
    intercept: float
    sha256: str  # of the classifier's file
    columns: list[ColumnScaling]

    @property
    def file_name(self) -> str:
        return "forest.xz" if self.classifier == "forest" else "arrays.npz"


class Bundle(NamedTuple):
    """A manifest with the content of its classifier file."""

    manifest: ModelManifest
    content: bytes

    def predict_probabilities(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of malignancy for each row of `values`, [rows, the manifest's columns]."""
        manifest = self.manifest
        low, factor = np.array([(column.low, column.factor) for column in manifest.columns]).T
        queries = Scaling(low, factor, fill=low).apply(values)
        scores = predict_from_serialized(manifest.classifier, manifest.parameter, self.content, queries)
        return expit(manifest.slope * scores + manifest.intercept)

    def save(self, directory: Path) -> None:
        """Write the classifier file and then the manifest to `directory`."""
        with open_output_file(directory / self.manifest.file_name) as temporary_path:
            temporary_path.write_bytes(self.content)
        with open_output_file(directory / MANIFEST_FILE_NAME) as temporary_path:
            temporary_path.write_text(self.manifest.model_dump_json(indent=1), encoding="utf-8")


def load_bundle(directory: Path) -> Bundle:
    """Read and verify the model in `directory`. Raises `InputError` if it is missing, corrupt or of another format."""
    try:
        manifest = ModelManifest.model_validate_json((directory / MANIFEST_FILE_NAME).read_bytes())
        bundle = Bundle(manifest, (directory / manifest.file_name).read_bytes())
        if hashlib.sha256(bundle.content).hexdigest() != manifest.sha256:
            raise ValueError(f"{manifest.file_name} does not match its sha256")
        bundle.predict_probabilities(np.zeros((1, len(manifest.columns))))
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}; give a directory written by `gpudcis mammo train`"
        ) from error
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise InputError(
            f"{directory / MANIFEST_FILE_NAME}: not a mammography model that this release reads ({cause})"
        ) from error
    except (ValueError, TypeError, IndexError, lzma.LZMAError, zipfile.BadZipFile, TreeliteError) as error:
        raise InputError(
            f"{directory}: the model is corrupt ({' '.join(str(error).split())}); train it again"
        ) from error
    return bundle
