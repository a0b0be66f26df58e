"""`gpudcis status`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gpudcis.errors import InputError

_MAX_LISTED_SLIDES = 20


def show_status(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="The output directory of `run` or `watch`.")],
    health: Annotated[
        bool, typer.Option("--health", help="Only check health: exit with 1 unless an instance is running normally.")
    ] = False,
    liveness: Annotated[
        bool, typer.Option("--liveness", help="Only check liveness: exit with 1 if the instance is absent or stalled.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the finished, failed, running and waiting slides of an output directory."""
    from gpudcis.batch.monitoring.heartbeat import read_heartbeat
    from gpudcis.batch.state.catalog import read_summary_rows
    from gpudcis.batch.state.journal import count_outcomes
    from gpudcis.batch.state.store import ResultStore
    from gpudcis.cli.progress import format_counts, make_printable

    store = ResultStore(output_directory)
    heartbeat = read_heartbeat(store)
    problem = heartbeat.problem if heartbeat else "no instance is running"
    if liveness and not health and heartbeat and not heartbeat.is_stalled:
        typer.echo("alive")
        return
    if health or liveness:
        typer.echo(make_printable(f"unhealthy: {problem}") if problem else "healthy")
        raise typer.Exit(1 if problem else 0)
    try:
        rows = read_summary_rows(output_directory)
        if not rows and not store.state_directory.is_dir():
            raise InputError(f"{output_directory}: is not an output directory of gpudcis; name the one given to -o")
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from error
    counts = count_outcomes(rows)
    errors = {row.slide: row.error or "" for row in rows if row.status == "failed" and not row.superseded_by}
    if as_json:
        activity = heartbeat and heartbeat.model_dump()
        state = {"format": 1, "counts": counts, "failed": errors, "healthy": not problem, "activity": activity}
        typer.echo(json.dumps(state, indent=2))
        return
    lines = [f"{output_directory}: {format_counts(counts)}."]
    if heartbeat:
        lines.append(
            f"`gpudcis {heartbeat.command}` is running (process {heartbeat.pid} on {heartbeat.host}, "
            f"device {heartbeat.device or 'not yet selected'}), with {heartbeat.queued} queued."
        )
        lines += [f"{heartbeat.undelivered} deliveries are outstanding."] if heartbeat.undelivered else []
        lines += [f"Problem: {problem}"] if problem else []
        running = {name: f"{stage}, {fraction:.0%}" for name, (stage, fraction) in heartbeat.running.items()}
        lines += _format_section("Running", running) + _format_section("Arriving", heartbeat.arriving)
    else:
        lines.append("No instance is running.")
    typer.echo("\n".join(map(make_printable, lines + _format_section("Failed", errors))))


def _format_section(title: str, details: dict[str, str]) -> list[str]:
    lines = [f"  {name}: {detail}" for name, detail in sorted(details.items())[:_MAX_LISTED_SLIDES]]
    if len(details) > _MAX_LISTED_SLIDES:
        lines.append(f"  and {len(details) - _MAX_LISTED_SLIDES} more, which --json lists")
    return [f"{title}:", *lines] if lines else []
