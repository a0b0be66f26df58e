"""The `gpudcis` command. Each module parses options and prints; it imports heavy modules inside its functions."""

import sys
from typing import Annotated

import typer

from gpudcis import __version__
from gpudcis.cli import batch, demo, doctor, evaluate, mammo, serve, status, train
from gpudcis.errors import GpudcisError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"gpudcis {__version__}")
        raise typer.Exit


@app.callback()
def _describe_program(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Find ductal carcinoma in situ in H&E slides of breast tissue. For research, not diagnosis."""


app.command("run")(batch.run_batch)
app.command("watch")(batch.watch_inbox)
app.command("serve")(serve.serve_results)
app.command("status")(status.show_status)
app.command("demo")(demo.run_demo)
app.command("evaluate")(evaluate.evaluate_manifest)
app.command("doctor")(doctor.check_installation)
app.command("train")(train.train_model)
app.add_typer(mammo.app, name="mammo")


def main() -> None:
    """Run the command line. A `GpudcisError` is printed as one line, with exit status 2."""
    try:
        app()
    except GpudcisError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
