"""The base class of every settings section."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    # Validated defaults dump as the same value does when it is written out, so both give the same cache key.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)
