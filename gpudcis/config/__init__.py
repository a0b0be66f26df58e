"""Settings, read from one YAML file."""

from pathlib import Path

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.config.batch import BatchSettings
from gpudcis.config.labels import LabelSettings
from gpudcis.config.output import OutputSettings
from gpudcis.config.quality import QualitySettings
from gpudcis.config.reading import ReadingSettings
from gpudcis.config.remote import RemoteSettings
from gpudcis.config.section import SettingsSection
from gpudcis.config.training import TrainingSettings
from gpudcis.config.yaml_file import read_yaml
from gpudcis.errors import InputError


class Settings(SettingsSection):
    """All settings, with one field per section of the YAML file."""

    analysis: AnalysisSettings = Field(default_factory=AnalysisSettings)
    reading: ReadingSettings = Field(default_factory=ReadingSettings)
    quality: QualitySettings = Field(default_factory=QualitySettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    batch: BatchSettings = Field(default_factory=BatchSettings)
    remote: RemoteSettings = Field(default_factory=RemoteSettings)
    labels: LabelSettings = Field(default_factory=LabelSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)


def load_settings(path: Path | str | None) -> Settings:
    """Return the defaults, overridden by the YAML file at `path` if it is not None. Raises `InputError`."""
    if path is None:
        return Settings()
    try:
        return Settings.model_validate(read_yaml(Path(path), Settings))
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from error


def format_validation_error(error: ValidationError) -> str:
    """Return every failure in `error` on one line, each with its key."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'top level'}: {_describe_cause(detail)}" for detail in error.errors()
    )


def _describe_cause(detail: ErrorDetails) -> str:
    if detail["type"] == "extra_forbidden":
        return "unknown key"
    expected = "Input should be lines of `key: value`" if detail["type"] == "model_type" else detail["msg"]
    actual = detail["input"]
    if actual is None:
        return f"{expected}, not empty"
    if isinstance(actual, str) and "://" in actual:  # A webhook's URL can be a credential.
        return f"{expected}, not text with a URL"
    return f"{expected}, not {actual!r:.80}" if isinstance(actual, str | int | float) else expected
