"""Atomic output files that never replace an input file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpudcis.errors import InputError
from gpudcis.utils.atomic_write import write_atomically


@contextmanager
def open_output_file(path: Path, input_paths: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. It is created immediately, so that errors come early.

    Raises `InputError` if `path` is one of `input_paths`, is not a regular file, or cannot be written.
    """
    try:
        if path.exists() and (not path.is_file() or any(map(path.samefile, input_paths))):
            raise InputError(f"{path}: is one of the inputs, or not a regular file; name another output file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.touch()
            yield temporary_path
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}") from error
