"""One annotation on a slide, independent of its file format."""

import math
from dataclasses import dataclass, field

from shapely import Geometry

UNCLASSIFIED = "Unclassified"

# From the Okabe-Ito palette, which is distinguishable with colour blindness.
_CLASS_COLORS = {"dcis": (213, 94, 0), "invasive": (204, 121, 167), "benign": (0, 114, 178)}
_DEFAULT_COLOR = (0, 158, 115)


@dataclass(frozen=True)
class Annotation:
    """An outline with its class name and measurements."""

    outline: Geometry
    """A polygon or multipolygon in level-0 pixels of the uncropped slide. Format readers also give points and lines."""
    name: str
    """The class name, as written."""
    measurements: dict[str, float] = field(default_factory=dict)
    other_names: tuple[str, ...] = ()
    """Other text that may be the class name, in formats that have no single field for it."""
    title: str | None = None
    """Text that viewers display on the outline; it is written, and not read back."""

    @property
    def finite_measurements(self) -> dict[str, float]:
        """The measurements without None, NaN and infinite values."""
        return {
            key: float(value) for key, value in self.measurements.items() if value is not None and math.isfinite(value)
        }


class AnnotationFormatError(Exception):
    """The cause and remedy of an invalid annotation file; the caller adds the file's path."""


def get_class_color(name: str) -> tuple[int, int, int]:
    """Return the RGB display colour of the class `name`."""
    return _CLASS_COLORS.get(name.lower(), _DEFAULT_COLOR)
