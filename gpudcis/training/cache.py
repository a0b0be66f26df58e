"""A content-addressed disk cache of arrays, which makes repeated training fast and interrupted training resumable."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from gpudcis.errors import InputError
from gpudcis.pipeline.provenance import get_library_versions
from gpudcis.slides.digest import compute_slide_digest
from gpudcis.slides.discovery import list_slide_files

type Arrays = dict[str, np.ndarray]

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_FEATURE_PACKAGES = ("annotations", "ducts", "kernels", "models", "regions", "slides", "tissue", "training", "utils")


class FeatureCache:
    """One `.npz` file for each key in `directory`; None selects the user's cache directory."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory or user_cache_path("gpudcis") / "features"
        try:
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise InputError(
                f"{self.directory}: {error.strerror}; set training.cache to a writable directory"
            ) from error

    def compute_key(self, *inputs: object) -> str:
        """Return the SHA-256 of `inputs`, serialized as JSON."""
        return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()

    def get_or_compute(self, key: str, compute_arrays: Callable[[], Arrays]) -> Arrays:
        """Return the arrays stored under `key`. If they are missing or truncated, compute and store them."""
        path = self.directory / f"{key}.npz"
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (FileNotFoundError, BadZipFile, EOFError):
            arrays = compute_arrays()
        with tempfile.NamedTemporaryFile(dir=self.directory, suffix=".part", delete=False) as output:
            np.savez(output, allow_pickle=False, **arrays)
        Path(output.name).replace(path)
        return arrays

    def get_slide_digest(self, path: Path) -> str:
        """Return the content digest of the slide at `path`, cached until a file of it changes in size or time."""
        stats = [(file.resolve(), file.stat()) for file in list_slide_files(path)]
        key = self.compute_key([(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
        return str(self.get_or_compute(key, lambda: {"digest": np.array(compute_slide_digest(path))})["digest"])


@cache
def compute_code_digest() -> str:
    """Return a SHA-256 of the feature and fitting code, and of the versions of the libraries that it calls."""
    digest = hashlib.sha256(json.dumps(get_library_versions(), sort_keys=True).encode())
    for package in _FEATURE_PACKAGES:
        for path in sorted((_PACKAGE_DIRECTORY / package).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
