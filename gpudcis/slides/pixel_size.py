"""The choice and validation of a slide's pixel size. All sizes are in µm per pixel, and pairs are (x, y)."""

from pathlib import Path

from gpudcis.errors import SlideError

MIN_MPP = 0.05
MAX_RELIABLE_MPP = 0.6
MAX_MPP = 1.1
MAX_PLAUSIBLE_MPP = 40.0
"""A larger value is a printer's or a screen's resolution: 600 dpi is 42 µm/px."""
MAX_DEFAULT_MPP_ERROR = 0.1
"""The fraction by which `--mpp` may differ from the size that a file states."""
UNITS_UM = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "\u03bcm", r"\u00B5m", "um", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}
"""The length of each unit that OME and ImageJ metadata name."""
_OVERRIDE_REMEDY = "give the true one in a manifest's mpp column, which overrides the file"

type PixelSize = tuple[float, float]


def parse_pixel_size(x: object, y: object, unit_um: float = 1) -> PixelSize | None:
    """Return the pixel size from metadata values in units of `unit_um`; None unless both are positive numbers.

    Some scanners write a decimal comma.
    """
    try:
        width, height = (float(str(value).replace(",", ".")) * unit_um for value in (x, y))
    except ValueError:
        return None
    return (width, height) if width > 0 and height > 0 else None


def is_plausible_size(size: PixelSize | None) -> bool:
    """Return whether `size` can be that of a microscope image."""
    return size is not None and all(MIN_MPP <= side <= MAX_PLAUSIBLE_MPP for side in size)


def resolve_pixel_size(
    path: Path, stated: PixelSize | None, override: float | None, default: float | None
) -> tuple[PixelSize, bool]:
    """Return the pixel size of the slide at `path`, and whether it is the one that the file has `stated`.

    `override` applies to this slide alone, and replaces the stated size. `default` applies to a whole batch, and is
    used only if the stated size is absent or implausible. Raises `SlideError` if `default` contradicts the stated
    size, or if the result is absent, implausible or too coarse.
    """
    if override is None and stated is not None and (default is None or is_plausible_size(stated)):
        if default is not None:
            _check_agreement(path, stated, default)
        size, is_stated = stated, True
    elif (requested := default if override is None else override) is not None:
        size, is_stated = (requested, requested), False
    else:
        raise SlideError(f"{path}: the file states no pixel size: give it with --mpp, in micrometres per pixel")
    if not is_plausible_size(size):
        raise SlideError(
            f"{path}: a pixel size of {_format_size(size)} µm cannot be right (expected {MIN_MPP} to {MAX_MPP}): "
            "give the true one with --mpp, in micrometres per pixel"
        )
    if max(size) > MAX_MPP:
        raise SlideError(
            f"{path}: {max(size):.3g} µm/px is too coarse: a scan at {MAX_MPP} µm/px or finer is needed, "
            f"best 0.5 (20×); if that figure is wrong, {_OVERRIDE_REMEDY}"
        )
    return (round(float(size[0]), 10), round(float(size[1]), 10)), is_stated


def _check_agreement(path: Path, stated: PixelSize, default: float) -> None:
    if any(round(abs(default / side - 1), 9) > MAX_DEFAULT_MPP_ERROR for side in stated):
        raise SlideError(
            f"{path}: the file states {_format_size(stated)} µm/px but --mpp is {default:g}, a difference of over "
            f"{MAX_DEFAULT_MPP_ERROR:.0%}: run this slide without --mpp or, if its value is wrong, {_OVERRIDE_REMEDY}"
        )


def _format_size(size: PixelSize) -> str:
    return " × ".join(dict.fromkeys(f"{side:.4g}" for side in size))
