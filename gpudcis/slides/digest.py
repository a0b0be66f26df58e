"""The content digest that identifies a slide, wherever it is stored and whatever its files are named."""

import hashlib
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpudcis.slides.discovery import is_hidden, list_slide_files


def compute_slide_digest(path: Path | str) -> str:
    """Return the SHA-256, in hexadecimal, of the slide at `path` with its companion files. Raises `OSError`."""
    return combine_digests(compute_file_digests(list_content_files(Path(path))))


def list_content_files(path: Path) -> list[Path]:
    """Return `path` followed by the other files of its slide. `path` can be a directory that holds one slide."""
    if not path.is_dir():
        return list_slide_files(path)
    files = list_slide_files(path)[1:] or sorted(child for child in path.iterdir() if not is_hidden(child.name))
    return [path, *files]


def compute_file_digests(files: Iterable[Path]) -> list[str]:
    """Return the SHA-256 of each of `files` that is a regular file. Raises `OSError`, also for a missing file."""
    digests = []
    for path in files:
        if stat.S_ISREG(path.stat().st_mode):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def combine_digests(file_digests: Sequence[str]) -> str:
    """Return the digest of a single file unchanged, and otherwise a digest of `file_digests` in sorted order."""
    if len(file_digests) == 1:
        return file_digests[0]
    return hashlib.sha256("".join(sorted(file_digests)).encode()).hexdigest()
