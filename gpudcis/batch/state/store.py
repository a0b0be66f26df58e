"""The output directory. A result is staged and then renamed, so that it appears complete or not at all."""

import errno
import fcntl
import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from gpudcis.batch.state import metadata
from gpudcis.batch.state.lineage import build_superseded_name
from gpudcis.batch.state.user_files import RERUN_NOTE_NAME, move_user_files
from gpudcis.errors import InputError
from gpudcis.utils.atomic_write import copy_permissions, write_atomically

STATE_DIRECTORY_NAME = ".gpudcis"
RECORD_NAME = "result.json"
RESERVED_NAMES = (STATE_DIRECTORY_NAME, "summary.csv", "index.html", "reviews.sqlite")

# The entries of a transaction directory. A restart reads them, so their names are part of the stored format.
_STAGED, _COMPLETE, _REPLACED, _TARGET_NAME = "new", "whole", "old", "name"
_TRANSACTION_NAME = re.compile("[0-9a-f]{32}")


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_file(path: Path) -> None:
    """Flush the file at `path` to the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text_durably(path: Path, text: str) -> None:
    """Replace the file at `path` atomically, and flush it to the disk."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="surrogateescape")
        sync_file(temporary_path)


class ResultStore:
    """The lock, the staging area and the result directories of `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory.absolute()
        self.state_directory = self.output_directory / STATE_DIRECTORY_NAME
        self._transactions_directory = self.state_directory / "drafts"
        self._lock_file: IO[bytes] | None = None

    def try_lock(self) -> bool:
        """Take the writer's lock unless it is held. Raises `InputError` if the directory is not writable."""
        try:
            self._transactions_directory.mkdir(parents=True, exist_ok=True)
            self._lock_file = self._lock_file or (self.state_directory / "lock").open("ab")
            return _try_flock(self._lock_file, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(f"{self.output_directory}: cannot write results there: {error.strerror}") from error

    def unlock(self) -> None:
        """Release the lock. The kernel also releases it when the process ends."""
        if self._lock_file:
            self._lock_file.close()

    def is_locked(self) -> bool:
        """Return whether an instance holds the writer's lock."""
        try:
            with (self.state_directory / "lock").open("rb") as file:
                return not _try_flock(file, fcntl.LOCK_SH)
        except OSError:
            return False

    def get_free_mb(self) -> float:
        """Return the free space of the output directory's disk, in MB."""
        return shutil.disk_usage(self.output_directory).free / 1e6

    def allocate_staging_directory(self) -> Path:
        """Return a unique path for a worker to create and write."""
        return self._transactions_directory / uuid4().hex / _STAGED

    def discard_staging_directory(self, staging_directory: Path) -> None:
        """Delete a transaction, unless it holds a previous result that `recover_transactions` must still process."""
        if not all(staging_directory.with_name(name).exists() for name in (_REPLACED, _TARGET_NAME)):
            shutil.rmtree(staging_directory.parent, ignore_errors=True)

    def has_result(self, name: str) -> bool:
        """Return whether `name` is a result directory, complete or not."""
        directory = self.output_directory / name
        return os.path.lexists(directory / RECORD_NAME) or os.path.lexists(directory / metadata.FILE_NAME)

    def inherit_permissions(self, staging_directory: Path, name: str) -> None:
        """Give a staged result the permissions of the directory `name`. A new file gets those of `result.json`."""
        template = self.output_directory / name
        if template.is_dir():
            for path in staging_directory.iterdir():
                is_known = os.path.isfile(template / path.name)  # noqa: PTH113 - never raises
                copy_permissions(template / (path.name if is_known else RECORD_NAME), path)
            copy_permissions(template, staging_directory)

    def supersede_result(self, name: str) -> str:
        """Rename the result directory `name`, with everything in it, and return its new name."""
        stored = metadata.read_metadata(self.output_directory / name)
        base_name = build_superseded_name(name, (stored.slide_digest or stored.get_id()) if stored else uuid4().hex)
        candidates = itertools.chain([base_name], (f"{base_name}-{number}" for number in itertools.count(2)))
        new_name = next(other for other in candidates if not os.path.lexists(self.output_directory / other))
        self.rename_result(name, new_name)
        return new_name

    def rename_result(self, name: str, new_name: str) -> None:
        """Rename the result directory `name` to `new_name`, which is unused or holds only hidden files."""
        source, target = self.output_directory / name, self.output_directory / new_name
        if target.is_dir():
            move_user_files(target, source)
        source.rename(target)

    def publish_result(self, staging_directory: Path, name: str) -> None:
        """Make `staging_directory` the result directory `name`. Once `name` is recorded, a restart completes this."""
        transaction, target = staging_directory.parent, self.output_directory / name
        staging_directory.rename(transaction / _COMPLETE)
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target) and not target.is_dir():
            raise FileExistsError(errno.EEXIST, "a file has the name of the result directory")
        write_text_durably(transaction / _TARGET_NAME, name)
        _commit_transaction(transaction, target)

    def recover_transactions(self) -> None:
        """Complete the publications that a kill interrupted, and delete all other staged results."""
        for transaction in self._transactions_directory.iterdir():
            if not _TRANSACTION_NAME.fullmatch(transaction.name) or not transaction.is_dir():
                continue  # File managers and backup programs leave files everywhere.
            with suppress(FileNotFoundError):
                name = os.fsdecode((transaction / _TARGET_NAME).read_bytes())
                _commit_transaction(transaction, self.output_directory / name)
            self.discard_staging_directory(transaction / _STAGED)

    def remove_result(self, name: str) -> None:
        """Delete the generated files of the result `name`, and its directory if that leaves it empty."""
        directory = self.output_directory / name
        stored = metadata.read_metadata(directory)
        for file_name in (*(stored.file_sizes if stored else ()), RERUN_NOTE_NAME, metadata.FILE_NAME):
            (directory / Path(file_name).name).unlink(missing_ok=True)
        with suppress(OSError):
            directory.rmdir()


def _commit_transaction(transaction: Path, target: Path) -> None:
    # Two renames, because network file systems cannot exchange two directories atomically.
    complete, replaced = transaction / _COMPLETE, transaction / _REPLACED
    if complete.exists() and not (replaced.exists() and target.exists()):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rename(replaced)
        try:
            complete.rename(target)
        except OSError:
            if replaced.exists():
                replaced.rename(target)
            raise
    if replaced.exists():
        move_user_files(replaced, target)
    (transaction / _TARGET_NAME).unlink()
    shutil.rmtree(transaction, ignore_errors=True)


def _try_flock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # SMB reports a held lock as EACCES.
            return False
        raise
    return True
