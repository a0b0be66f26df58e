"""The options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpudcis.utils.urls import is_url


class DeviceChoice(StrEnum):
    """The values of `--device`."""

    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def _parse_output_directory(value: str | Path) -> Path:
    if is_url(value):
        raise typer.BadParameter(
            "expected a local directory, got a URL; to copy results to a bucket, set remote.publish_url in --config"
        )
    return Path(value)


def _validate_fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise typer.BadParameter(f"expected a number from 0 to 1, got {value}")
    return value


def _validate_mpp(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter(f"expected a positive pixel size in micrometres, such as 0.5, got {value}")
    return value


OutputDirectory = Annotated[
    Path,
    typer.Option("--out", "-o", metavar="OUT", parser=_parse_output_directory, help="The directory for the results."),
]
Device = Annotated[DeviceChoice, typer.Option("--device", help="auto uses the GPUs if there are any.")]
Mpp = Annotated[
    float | None,
    typer.Option("--mpp", metavar="X", callback=_validate_mpp, help="Micrometres per pixel, for files that give none."),
]
Model = Annotated[
    Path | None, typer.Option("--model", metavar="DIR", help="A model to use instead of the bundled one.")
]
Config = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="Settings, as YAML.")]
Threshold = Annotated[
    float | None,
    typer.Option(
        "--threshold", metavar="X", callback=_validate_fraction, help="The score that flags DCIS. Default: the model's."
    ),
]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Analyse on the workers of this Dask scheduler.")
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Retry the slides that failed before.")]
Roi = Annotated[
    Path | None,
    typer.Option(
        "--roi", metavar="PATH", help="Analyse only this annotation file's area; or a directory, one per slide."
    ),
]
