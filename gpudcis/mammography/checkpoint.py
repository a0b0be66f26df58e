"""A benchmark's completed runs in SQLite, so that an interrupted benchmark can resume."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from gpudcis.errors import InputError
from gpudcis.mammography.protocol import Trial

FORMAT_VERSION = 1


class Run(NamedTuple):
    """Identifies one train/test split of one view with one feature set."""

    features: str
    view: str
    split: int


class Checkpoint:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def read_runs(self) -> dict[Run, list[Trial]]:
        """Return the trials of every completed run."""
        rows = self._database.execute("SELECT features, view, split, trials FROM runs")
        return {Run(*run): [Trial(*trial) for trial in json.loads(trials)] for *run, trials in rows}

    def add_run(self, run: Run, trials: list[Trial]) -> None:
        """Commit the `trials` of `run`."""
        self._database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)", (*run, json.dumps(trials)))


@contextmanager
def open_checkpoint(path: Path, experiment_digest: str) -> Iterator[Checkpoint]:
    """Open or create the checkpoint at `path`. Raises `InputError` if its `experiment_digest` differs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS about (format, experiment)")
            database.execute(
                "CREATE TABLE IF NOT EXISTS runs (features, view, split, trials, PRIMARY KEY (features, view, split))"
            )
            database.execute(
                "INSERT INTO about SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM about)",
                (FORMAT_VERSION, experiment_digest),
            )
            if database.execute("SELECT format, experiment FROM about").fetchone() != (
                FORMAT_VERSION,
                experiment_digest,
            ):
                raise InputError(
                    f"{path.parent}: contains a benchmark of other data or options; choose another directory"
                )
            yield Checkpoint(database)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"{path}: cannot write the checkpoint ({error}); choose another directory") from error
