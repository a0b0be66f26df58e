"""How slides are decoded."""

from typing import Literal

from gpudcis.config.section import SettingsSection


class ReadingSettings(SettingsSection):
    """The `reading` section."""

    decoder: Literal[
        "auto", "cuda-jpeg", "nvimgcodec", "cucim", "cucim-cuda", "tiff", "dicom", "image", "zarr", "openslide", "czi"
    ] = "auto"
    """`auto` selects the fastest decoder that gives correct colours. A named decoder has no fallback."""
    apply_icc_profile: bool = True
    """Convert colours to sRGB through the slide's embedded ICC profile."""
