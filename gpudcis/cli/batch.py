"""`gpudcis run` and `gpudcis watch`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpudcis.batch.workers.factory import DetectorFactory
from gpudcis.cli import options

if TYPE_CHECKING:
    from gpudcis.batch.runner import BatchRunner

detector_factory: ContextVar[DetectorFactory | None] = ContextVar("detector_factory", default=None)
"""Set by a program that runs these commands with another detector."""


def run_batch(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Slides, directories, CSV manifests, s3:// and DICOMweb URLs."),
    ],
    output_directory: options.OutputDirectory,
    device: options.Device = options.DeviceChoice.auto,
    mpp: options.Mpp = None,
    model: options.Model = None,
    config: options.Config = None,
    threshold: options.Threshold = None,
    scheduler: options.Scheduler = None,
    retry_failed: options.RetryFailed = False,
    roi: options.Roi = None,
) -> None:
    """Analyse slides. A rerun skips those that are finished.

    Exit status: 0 when every slide was analysed, 1 when some failed, 2 for a usage error.
    """
    from gpudcis.cli.progress import format_counts, make_printable

    with _open_runner(
        output_directory,
        config,
        scheduler,
        retry_failed,
        device=device.value,
        model=model,
        threshold=threshold,
        mpp=mpp,
        roi=roi,
    ) as runner:
        summary = runner.run_batch(inputs)
    sentences = [f"{summary.slide_count} slide{'s' * (summary.slide_count > 1)}: {format_counts(summary.counts)}."]
    if summary.skipped_count:
        sentences.append(f"Skipped {summary.skipped_count}, unchanged since an earlier run.")
    if summary.device:
        sentences.append(f"Device: {summary.device}.")
    if summary.stop_signal:
        sentences.append("Stopped early: run the same command to continue.")
    typer.echo(" ".join([*sentences, f"Results: {make_printable(str(output_directory / summary.worklist_name))}"]))
    if summary.stop_signal or summary.counts["failed"]:
        raise typer.Exit(128 + summary.stop_signal if summary.stop_signal else 1)


def watch_inbox(
    inbox: Annotated[
        str, typer.Argument(metavar="INBOX", help="The directory, s3:// prefix or DICOMweb URL to watch.")
    ],
    output_directory: options.OutputDirectory,
    device: options.Device = options.DeviceChoice.auto,
    mpp: options.Mpp = None,
    model: options.Model = None,
    config: options.Config = None,
    threshold: options.Threshold = None,
    scheduler: options.Scheduler = None,
    retry_failed: options.RetryFailed = False,
) -> None:
    """Analyse slides as they arrive, until stopped."""
    with _open_runner(
        output_directory,
        config,
        scheduler,
        retry_failed,
        device=device.value,
        model=model,
        threshold=threshold,
        mpp=mpp,
    ) as runner:
        runner.watch_inbox(inbox)


@contextmanager
def _open_runner(
    output_directory: Path, config_path: Path | None, dask_address: str | None, retry_failed: bool, **run_options: Any
) -> Iterator["BatchRunner"]:
    from gpudcis.batch.workers.launcher import ChildProcess

    # The first worker is spawned before the imports below, so that its own imports run at the same time.
    with nullcontext() if dask_address else closing(ChildProcess()) as first_child:
        from gpudcis.batch.run_config import create_run_config
        from gpudcis.batch.runner import BatchRunner
        from gpudcis.cli.progress import show_batch_progress
        from gpudcis.config import load_settings

        config = create_run_config(load_settings(config_path), detector_factory=detector_factory.get(), **run_options)
        with show_batch_progress() as listeners:
            yield BatchRunner(
                output_directory,
                config,
                listeners=listeners,
                first_child=first_child,
                dask_address=dask_address,
                retry_failed=retry_failed,
            )
