"""`gpudcis doctor`."""

import typer

from gpudcis.cli import options


def check_installation(device: options.Device = options.DeviceChoice.auto, model: options.Model = None) -> None:
    """Check the libraries, GPU, decoders and model, and that GPU and CPU results agree."""
    from gpudcis.diagnostics.checks import run_checks

    has_failed = False
    for name, status, detail in run_checks(device.value, model):
        typer.echo(f"{name:20}{status:9}{detail}")
        has_failed |= status == "FAILED"
    raise typer.Exit(int(has_failed))
