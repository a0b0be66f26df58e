"""What is written for each slide."""

from typing import Literal

from pydantic import Field

from gpudcis.config.section import SettingsSection


class OutputSettings(SettingsSection):
    """The `output` section."""

    formats: tuple[Literal["asap", "imagescope", "dicom", "parquet"], ...] = ()
    """Files to write in addition to the default ones. `dicom` applies to DICOM slides only."""
    crops: int = Field(default=12, ge=0, le=200)
    """How many regions a report shows as high-resolution images."""
