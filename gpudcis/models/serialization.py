"""Writing a bundle. A concurrent reader, or a crash, sees either the complete old bundle or the complete new one."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpudcis.errors import InputError
from gpudcis.models.bundle import MANIFEST_FILE_NAME, BundleManifest, compute_content_hash, load_bundle
from gpudcis.models.classifiers import PairwiseClassifier
from gpudcis.utils.atomic_write import write_atomically

MODEL_CARD_FILE_NAME = "MODEL_CARD.md"

type FileContents = dict[str, bytes]
"""The content of each file of one bundle part, by role."""


def serialize_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    """Return `arrays` as a compressed `.npz` file."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def serialize_classifiers(classifiers: dict[str, PairwiseClassifier]) -> FileContents:
    """Return the files of the pairwise `classifiers`."""
    contents = {}
    for name, classifier in classifiers.items():
        contents[name] = serialize_arrays(classifier.arrays)
        if classifier.boosting:
            contents[f"{name}-boosting"] = classifier.boosting.to_bytes()
    return contents


def make_file_names(contents: FileContents) -> dict[str, str]:
    """Return the content-addressed file name for each role, as `BundlePart.files` stores it."""
    return {
        role: f"{role}.{compute_content_hash(content)}.{'npz' if content.startswith(b'PK') else 'tl.xz'}"
        for role, content in contents.items()
    }


def check_output_directory(directory: Path) -> None:
    """Create `directory`. Raises `InputError` if it is not writable, or if saving would replace unrelated files."""
    if (directory / MANIFEST_FILE_NAME).exists():
        load_bundle(directory)
    elif (directory / MODEL_CARD_FILE_NAME).exists():
        raise InputError(f"{directory}: contains a {MODEL_CARD_FILE_NAME} but no model; choose another directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory}: cannot write the model: {error.strerror}") from error


def save_bundle(directory: Path, manifest: BundleManifest, contents: FileContents, model_card: str) -> None:
    """Write all parts' `contents`, then `manifest`, then delete the files that only the previous manifest listed."""
    previous_names: set[str] = set()
    with suppress(InputError):
        previous = load_bundle(directory).manifest
        previous_names = {name for part in previous.parts for name in part.files.values()}
    files = {name: contents[role] for role, name in make_file_names(contents).items()}
    files[MANIFEST_FILE_NAME] = manifest.model_dump_json(indent=1).encode() + b"\n"
    files[MODEL_CARD_FILE_NAME] = model_card.encode()
    try:
        for name, content in files.items():
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        for name in previous_names - files.keys():
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{directory}: cannot write the model: {error.strerror}") from error
