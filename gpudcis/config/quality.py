"""When lost tissue gives a warning or fails a slide."""

from pydantic import Field

from gpudcis.config.section import SettingsSection


class QualitySettings(SettingsSection):
    """The `quality` section."""

    max_lost_share: float = Field(default=0.25, ge=0, lt=1)
    """A slide fails if a larger fraction of its tissue is under pen or debris, unread or out of focus."""
    max_unread_share: float = Field(default=0.05, ge=0, lt=1)
    """The same for unread tissue alone, as a damaged file can be copied or scanned again."""
    warn_lost_mm2: float = Field(default=0.02, ge=0)
    """One patch of lost tissue this large could hide a lesion, and gives a warning."""
    max_regions: int = Field(default=100_000, ge=1)
