"""Workers, retries and watching."""

from pydantic import Field

from gpudcis.config.section import SettingsSection


class BatchSettings(SettingsSection):
    """The `batch` section."""

    workers: int | None = Field(default=None, ge=1, le=256)
    """Worker processes on the CPU, or on each GPU. By default, what the cores and the memory allow."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads per slide. By default all cores for a single slide, and a fraction of them in a batch."""
    attempts: int = Field(default=3, ge=1, le=100)
    """How many times a slide is tried if it crashes or hangs its worker."""
    time_limit_s: float = Field(default=900, gt=0)
    """A slide that makes no progress for this long counts as hung."""
    min_free_mb: float = Field(default=100, ge=1)
    """Work pauses while the output disk has less free space."""
    poll_s: float = Field(default=3, gt=0, le=3600)
    """The interval between scans of the watched directory."""
    settle_s: float = Field(default=5, ge=0)
    """How long a slide's files must stay unchanged before it is enqueued."""
    stall_s: float = Field(default=120, ge=0)
    """The timeout after which an unchanged file that appears incomplete is enqueued anyway."""
    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    """Serve Prometheus metrics on this port."""
    metrics_address: str = "127.0.0.1"
