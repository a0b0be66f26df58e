"""Preserves what users added to or changed in a result directory."""

import filecmp
import itertools
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from gpudcis.batch.monitoring.events import log_event
from gpudcis.batch.state.metadata import FILE_NAME, ResultMetadata, read_metadata
from gpudcis.slides.digest import compute_file_digests

RERUN_NOTE_NAME = "rerun-failed.txt"
_ANNOTATION_PREFIX = "regions."
_MTIME_TOLERANCE_S = 2


def is_result_intact(directory: Path, metadata: ResultMetadata) -> bool:
    """Return whether each generated file has its recorded size, or is an annotation file that a user edited."""
    try:
        return all(
            os.stat(f"{directory}/{name}").st_size == size or _is_valid_annotation_file(directory / name)  # noqa: PTH116
            for name, size in metadata.file_sizes.items()
        )
    except OSError:
        return False


def is_unmodified(path: Path, metadata: ResultMetadata) -> bool:
    """Return whether `path` is one of the generated files of `metadata`, with its original content."""
    try:
        status = path.stat()
        if status.st_size != metadata.file_sizes.get(path.name):
            return False
        if path.name in metadata.file_digests:
            return compute_file_digests([path]) == [metadata.file_digests[path.name]]
        # Release 0.1.0 stored no digests. It wrote the metadata file last.
        is_newer = status.st_mtime > path.with_name(FILE_NAME).stat().st_mtime + _MTIME_TOLERANCE_S
        return not (is_newer and path.name.startswith(_ANNOTATION_PREFIX))
    except OSError:
        return False


def list_user_files(directory: Path) -> list[Path]:
    """Return the entries of a result directory that users added or edited. An emptied generated file is neither."""
    metadata = read_metadata(directory)
    paths = [path for path in sorted(directory.iterdir()) if path.name not in (FILE_NAME, RERUN_NOTE_NAME)]
    if not metadata:
        return paths
    return [
        path
        for path in paths
        if path.name not in metadata.file_sizes or (path.lstat().st_size and not is_unmodified(path, metadata))
    ]


def move_user_files(source: Path, destination: Path) -> None:
    """Move the user files of the result directory `source` into `destination`, renaming those that conflict."""
    for path in list_user_files(source):
        target = destination / path.name
        if not os.path.lexists(target):
            path.rename(target)
        elif not (path.is_file() and filecmp.cmp(path, target, shallow=False)):
            keep_edited_file(path, target)


def keep_edited_file(path: Path, generated_path: Path) -> None:
    """Move the user's version `path` of `generated_path` to an unused name beside it, as in `regions.edited.csv`."""
    stem, suffix = generated_path.stem, generated_path.suffix
    names = itertools.chain([f"{stem}.edited{suffix}"], (f"{stem}.edited-{n}{suffix}" for n in itertools.count(2)))
    kept_path = next(other for other in map(generated_path.with_name, names) if not os.path.lexists(other))
    path.rename(kept_path)
    log_event("edit_kept", f"{generated_path} was edited; that version is now {kept_path.name}.", level=logging.WARNING)


def _is_valid_annotation_file(path: Path) -> bool:
    if not path.name.startswith(_ANNOTATION_PREFIX) or not path.stat().st_size:
        return False
    with suppress(ValueError, RecursionError):
        return path.suffix != ".geojson" or json.loads(path.read_bytes()) is not None
    return False
