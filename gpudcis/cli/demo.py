"""`gpudcis demo`."""

import shlex
import sys
from pathlib import Path

import typer

from gpudcis.cli import options
from gpudcis.cli.batch import run_batch
from gpudcis.errors import InputError

_SLIDE_NAME = "synthetic-demo.tif"


def run_demo(
    output_directory: options.OutputDirectory = Path("demo-results"), device: options.Device = options.DeviceChoice.auto
) -> None:
    """Draw a synthetic slide and analyse it."""
    from gpudcis.diagnostics.synthetic import draw_slide

    slide_path = output_directory / "slide" / _SLIDE_NAME
    typer.echo(
        f"Drawing a synthetic slide, {slide_path}. It is not real tissue: its scores say nothing about accuracy."
    )
    try:
        slide_path.parent.mkdir(parents=True, exist_ok=True)
        draw_slide(slide_path)
    except OSError as error:
        raise InputError(f"{output_directory}: cannot write the synthetic slide: {error.strerror}") from error
    run_batch([str(slide_path)], output_directory, device)
    typer.echo(
        f"Open {(output_directory / _SLIDE_NAME / 'report.html').absolute()} to see the synthetic slide's report."
    )
    # `make demo` runs a program that is not on PATH.
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "gpudcis" else [sys.executable, "-m", "gpudcis"]
    typer.echo(f"To review it at full resolution, run: {shlex.join([*program, 'serve', str(output_directory)])}")
