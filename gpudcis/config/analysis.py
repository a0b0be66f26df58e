"""The method's parameters. A model bundle carries those it was trained with."""

from typing import Self

from pydantic import Field, model_validator

from gpudcis.config.section import SettingsSection

DUCT_AND_REGION_SETTINGS = frozenset({"link_um", "prune_um", "least_region_um2", "texture_superpixel_um"})
"""The keys on which the tissue forests do not depend."""


class AnalysisSettings(SettingsSection):
    """The `analysis` section. Lengths are in µm, and pixel sizes in µm per pixel."""

    middle_mpp: float = Field(default=1.0, ge=0.8, le=1.0)
    """The middle scale's pixel size. The coarse scale's is four times this, and that of region texture half."""
    fine_mpp: float = Field(default=1.0, gt=0)
    """The middle scale's pixel size, or a half or a quarter of it."""
    coarse_superpixel_um: float = Field(default=128, ge=32, le=400)
    middle_superpixel_um: float = Field(default=24, ge=12, le=60)
    fine_superpixel_um: float = Field(default=12, ge=6, le=24)
    texture_superpixel_um: float = Field(default=36, ge=16, le=80)
    background_density: float = Field(default=0.1, gt=0, lt=1)
    """A pixel is background below this mean optical density, if each channel is below `background_channel_density`."""
    background_channel_density: float = Field(default=0.14, gt=0, lt=1)
    background_share: float = Field(default=0.9, gt=0, lt=1)
    """A superpixel with a larger fraction of background pixels is background."""
    confidence: float = Field(default=0.7, ge=0, le=1)
    """A middle superpixel whose class probability is lower is classified again at the fine scale."""
    link_um: float = Field(default=24, gt=0, le=100)
    """The longest edge of the neighbourhood graph."""
    prune_um: float = Field(default=150, gt=0, le=600)
    """A Delaunay triangle is cut where perimeter × elongation × heterogeneity is over this."""
    least_region_um2: float = Field(default=8000, ge=2000)

    @model_validator(mode="after")
    def _check_fine_mpp(self) -> Self:
        if (
            self.fine_upsample_factor not in (1, 2, 4)
            or abs(self.fine_mpp * self.fine_upsample_factor / self.middle_mpp - 1) > 0.01
        ):
            raise ValueError("fine_mpp must be middle_mpp, or a half or a quarter of it")
        return self

    @property
    def fine_upsample_factor(self) -> int:
        """Fine-scale pixels per middle-scale pixel, along one axis."""
        return round(self.middle_mpp / self.fine_mpp)

    @property
    def map_mpp(self) -> float:
        """The pixel size of the coarse scale and of the tissue map."""
        return 4 * self.middle_mpp

    def apply_overrides(self, overrides: "AnalysisSettings") -> "AnalysisSettings":
        """Return a copy with the values that are explicitly set in `overrides`."""
        return AnalysisSettings.model_validate(self.model_dump() | overrides.model_dump(exclude_unset=True))

    def describe_conflicts(self, overrides: "AnalysisSettings", ignored_keys: frozenset[str] = frozenset()) -> str:
        """Describe the explicit `overrides` that differ from these settings, except `ignored_keys`; '' if none."""
        explicit = overrides.model_dump(exclude_unset=True, exclude=set(ignored_keys))
        return ", ".join(
            f"{key} {value}, not {explicit[key]}" for key, value in self if explicit.get(key, value) != value
        )
