"""`gpudcis evaluate`."""

from pathlib import Path
from typing import Annotated

import typer


def evaluate_manifest(
    manifest: Annotated[Path, typer.Argument(help="A CSV of slides with labels, annotations or masks.")],
    results_directory: Annotated[
        Path, typer.Option("--results", metavar="OUT", help="The output directory of `gpudcis run`.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Where to write metrics.json and plots.")
    ],
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings that map class names.")] = None,
) -> None:
    """Compare a run's results with labels: ROC, FROC and Dice."""
    from gpudcis.config import load_settings
    from gpudcis.evaluation import run, summary

    record = run.run_evaluation(manifest, results_directory, output_directory, load_settings(config).labels)
    typer.echo("\n".join([summary.format_counts(record), *summary.list_warnings(record), ""]))
    rows = summary.build_table(record)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    typer.echo(f"\nWrote {output_directory / run.METRICS_FILE} and {output_directory / run.PAGE_FILE}")
    if record.slides.failed or record.slides.missing or not record.slides.total:
        raise typer.Exit(1)
