"""Object storage, DICOMweb and the webhook. Credentials come from the environment, never from these settings."""

from pydantic import Field

from gpudcis.config.section import SettingsSection


class RemoteSettings(SettingsSection):
    """How remote slides are downloaded, and where results are delivered."""

    publish_url: str | None = Field(default=None, repr=False)
    """An `s3://` prefix that receives a copy of each result directory."""
    store_annotations: bool = False
    """Whether to store each result's outlines on the DICOMweb server that the slide came from."""
    webhook_url: str | None = Field(default=None, repr=False)
    """An HTTP or HTTPS URL that receives one signed POST for each finished or failed slide."""
    poll_s: float = Field(default=30, gt=0, le=86400)
    """The interval at which `watch` lists a remote inbox."""
    settle_s: float = Field(default=60, ge=0)
    """How long a slide of several objects or DICOM instances must stay unchanged before `watch` downloads it."""
    spool_slides: int = Field(default=8, ge=1, le=1024)
    """The most slides that are downloading or downloaded at one time."""
    spool_mb: float = Field(default=20_000, gt=0)
    """The most space that those slides take. A larger slide is downloaded when the spool is empty."""
    outage_limit_s: float = Field(default=900, ge=0)
    """How long `run` retries an unavailable service before it exits. `watch` retries indefinitely."""
