"""The complete benchmark on one table: every feature set, view and split."""

import hashlib
from pathlib import Path

import numpy as np

from gpudcis.errors import InputError
from gpudcis.mammography.checkpoint import Run, open_checkpoint
from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.dataset import Dataset
from gpudcis.mammography.outputs import open_output_file
from gpudcis.mammography.process_pool import ProcessPool
from gpudcis.mammography.protocol import Trial, run_trials
from gpudcis.mammography.ranking import FeatureSetRuns, RankingRow, compute_classifier_wins, rank_feature_sets
from gpudcis.mammography.report import write_report
from gpudcis.utils.tables import write_table

POOLED = "pooled"
CHECKPOINT_FILE_NAME = "checkpoint.sqlite"
OUTPUT_FILE_NAMES = ("ranking.csv", "runs.csv", "wins.csv", "report.html")


def run_benchmark(
    dataset: Dataset,
    output_directory: Path,
    pool: ProcessPool,
    split_count: int = 50,
    seed: int = 0,
    shuffle: bool = False,
) -> tuple[list[RankingRow], str]:
    """Run `split_count` splits of each view, resuming from any checkpoint, and write to `output_directory`.

    Returns the ranking and a text summary of the data. Raises `InputError` if the directory contains other results.
    """
    views = _group_rows_by_view(dataset)
    # Pooled rows get the splits of both views, for the same number of runs.
    view_splits = [
        (view, split) for split in range(split_count * 2 if POOLED in views else split_count) for view in views
    ]
    checkpoint_path = output_directory / CHECKPOINT_FILE_NAME
    if not checkpoint_path.exists() and any((output_directory / name).exists() for name in OUTPUT_FILE_NAMES):
        raise InputError(f"{output_directory}: contains results that would be overwritten; choose another directory")
    samples = {view: dataset.samples.select_rows(rows) for view, rows in views.items()}
    with open_checkpoint(checkpoint_path, _compute_experiment_digest(dataset, views, seed, shuffle)) as checkpoint:
        completed = checkpoint.read_runs()
        requested = [Run(name, *view_split) for view_split in view_splits for name in dataset.feature_sets]
        pending = [run for run in requested if run not in completed]
        tasks = [
            (samples[view], dataset.feature_sets[name], (seed, list(views).index(view), split), shuffle)
            for name, view, split in pending
        ]
        for run, trials in zip(pending, pool.map(run_trials, tasks), strict=True):
            checkpoint.add_run(run, trials)
            completed[run] = trials
    results = {
        name: FeatureSetRuns([completed[Run(name, *view_split)] for view_split in view_splits])
        for name in dataset.feature_sets
    }
    ranking = rank_feature_sets(results)
    summary = _format_summary(dataset, views, len(view_splits), seed, shuffle)
    _write_results(output_directory, results, view_splits, ranking, summary)
    return ranking, summary


def _group_rows_by_view(dataset: Dataset) -> dict[str, np.ndarray]:
    row_views = dataset.views
    if np.mean(row_views == "") >= 0.5:
        return {POOLED: np.arange(len(row_views))}
    views = {str(view): np.flatnonzero(row_views == view) for view in np.unique(row_views) if view}
    for view, rows in views.items():
        dataset.check_classes(rows, f"the {view} views")
    return views


def _compute_experiment_digest(dataset: Dataset, views: dict[str, np.ndarray], seed: int, shuffle: bool) -> str:
    grids = [classifier.grid for classifier in CLASSIFIERS.values()]
    digest = hashlib.sha256(repr((dataset.columns, list(views), grids, seed, shuffle)).encode())
    for array in (*dataset.samples, *views.values()):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _format_summary(dataset: Dataset, views: dict[str, np.ndarray], run_count: int, seed: int, shuffle: bool) -> str:
    samples = dataset.samples.select_rows(np.concatenate(list(views.values())))
    counts = ", ".join(f"{len(rows)} {view}" for view, rows in views.items())
    sentences = [
        f"{len(samples.patients)} images ({counts}; {samples.malignant.sum()} malignant) of "
        f"{len(set(samples.patients))} patients; {run_count} runs, seed {seed}."
    ]
    if dataset.non_mass_count:
        sentences.append(f"Left out as not masses: {dataset.non_mass_count}.")
    if missing_view_count := len(dataset.rows) - len(samples.patients):
        sentences.append(f"Left out for having no view: {missing_view_count}.")
    if shuffle:
        sentences.append("The labels were shuffled: these figures show chance level.")
    return " ".join(sentences)


def _write_results(
    output_directory: Path,
    results: dict[str, FeatureSetRuns],
    view_splits: list[tuple[str, int]],
    ranking: list[RankingRow],
    summary: str,
) -> None:
    wins = compute_classifier_wins(results)
    run_rows = (
        {"features": name, "view": view, "split": split, **trial._asdict(), "nested_choice": i == choice}
        for name, runs in results.items()
        for (view, split), trials, choice in zip(view_splits, runs.trials, runs.nested_choices.tolist(), strict=True)
        for i, trial in enumerate(trials)
    )
    with open_output_file(output_directory / "runs.csv") as temporary_path:
        write_table(temporary_path, [*Run._fields, *Trial._fields, "nested_choice"], run_rows)
    with open_output_file(output_directory / "ranking.csv") as temporary_path:
        write_table(temporary_path, RankingRow._fields, (row._asdict() for row in ranking))
    with open_output_file(output_directory / "wins.csv") as temporary_path:
        write_table(temporary_path, ["features", *CLASSIFIERS], ({"features": group, **wins[group]} for group in wins))
    with open_output_file(output_directory / "report.html") as temporary_path:
        write_report(temporary_path, summary, ranking, results, wins)
