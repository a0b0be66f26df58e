"""The result of analysing one slide. All coordinates are level-0 pixels of the uncropped slide."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from shapely import MultiPolygon, Polygon

from gpudcis.slides.info import SlideInfo

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

    from gpudcis.config.output import OutputSettings

type Status = Literal["ok", "no_tissue", "failed"]


class Provenance(TypedDict, total=False):
    """What produced a result, as JSON values. The detector sets every key."""

    versions: dict[str, str]
    model_digest: str
    settings: dict[str, Any]
    device: str
    decoder: str | None


class DisplayClass(IntEnum):
    """The pixel values of `ResultImages.tissue`."""

    GLASS = 0
    EPITHELIUM = 1
    OTHER = 2
    EXCLUDED = 3


@dataclass(frozen=True)
class Region:
    """One outlined duct, epithelial cluster or invasive area, with its scores."""

    outline: Polygon | MultiPolygon
    score: float
    """The estimated probability of DCIS, from 0 to 1."""
    invasive_score: float
    """The estimated probability of invasive carcinoma, from 0 to 1."""
    area_mm2: float
    ink_distance_mm: float | None = None
    """The distance from the outline to the nearest margin ink; None if the slide has none."""
    unusual: bool = False
    """Whether artefacts cover so much of the region that neither a high nor a low score can be trusted."""


@dataclass(frozen=True)
class ResultImages:
    """Images that each cover the whole slide."""

    tissue: np.ndarray
    """uint8 (height, width) `DisplayClass` values, at 4 µm/px or finer."""
    overview: np.ndarray
    """uint8 (height, width, 3) RGB; coarser than `tissue` on large slides."""
    margin_ink: np.ndarray | None = None
    """A boolean (height, width) mask of the margin ink; None if the slide has none."""


def _import_views() -> ModuleType:
    """Import on first use: the views depend on the report package, which depends on this module."""
    from gpudcis.api import views

    return views


class _Measure[Value]:
    """A read-only attribute of `Result` that gives the measure of the same name in result.json."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: "Result", owner: type | None = None) -> Value | None:
        return self if result is None else result.measures[self._name]


@dataclass
class Result:
    """The regions, areas and status of one slide. Scores and flags are None unless `status` is `ok`."""

    path: Path
    status: Status
    error: str | None = None
    slide: SlideInfo | None = None
    regions: list[Region] = field(default_factory=list)
    """Sorted by descending DCIS score."""
    threshold: float | None = None
    invasive_threshold: float | None = None
    tissue_mm2: float | None = None
    epithelium_mm2: float | None = None
    excluded_mm2: dict[str, float] = field(default_factory=dict)
    """The area excluded from the analysis, by cause: `ink`, `unread`, `out_of_focus`, `debris`, `cautery`, `fold`."""
    warnings: list[str] = field(default_factory=list)
    timings_s: dict[str, float] = field(default_factory=dict)
    """Seconds by stage, and `total`."""
    provenance: Provenance = field(default_factory=lambda: Provenance())
    pictures: ResultImages | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """For each feature name, an array with one value per item of `regions`."""
    roi: Polygon | MultiPolygon | None = None
    """The region of interest, to which all regions, areas, scores and flags are limited; None for the whole slide."""
    url: str | None = None
    """Where the slide was downloaded from; None for a local slide."""

    region_count = _Measure[int]()
    flagged_regions = _Measure[int]()
    flagged_mm2 = _Measure[float]()
    flagged_largest_mm = _Measure[float]()
    flagged_extent_mm = _Measure[float]()
    invasive_regions = _Measure[int]()
    invasive_mm2 = _Measure[float]()
    invasive_largest_mm = _Measure[float]()
    invasive_extent_mm = _Measure[float]()
    ink_distance_mm = _Measure[float]()
    excluded_total_mm2 = _Measure[float]()

    def __repr__(self) -> str:
        values: dict[str, object] = {"status": self.status}
        if self.status == "ok":
            values |= {"score": round(self.score or 0.0, 3), "flagged": self.flagged}
            values |= {"invasive_flagged": self.invasive_flagged, "regions": len(self.regions)}
        optional = {"roi_mm2": self.roi_mm2, "warnings": len(self.warnings), "error": self.error}
        values |= {name: value for name, value in optional.items() if value}
        return f"Result({self.path.name!r}, {', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def measures(self) -> dict[str, Any]:
        """The slide-level measures of result.json, by name, at the current thresholds. Each is also an attribute."""
        return _import_views().compute_measures(self)

    @property
    def roi_mm2(self) -> float | None:
        """The area of `roi`; None if the whole slide was analysed."""
        if self.roi is None or self.slide is None:
            return None
        return round(self.roi.area * self.slide.mpp[0] * self.slide.mpp[1] / 1e6, 6)

    @property
    def score(self) -> float | None:
        """The highest DCIS score of a region; 0 if there is tissue but no region."""
        return max((region.score for region in self.regions), default=0.0) if self.status == "ok" else None

    @property
    def invasive_score(self) -> float | None:
        """The highest invasive score of a region; 0 if there is tissue but no region."""
        return max((region.invasive_score for region in self.regions), default=0.0) if self.status == "ok" else None

    @property
    def flagged(self) -> bool | None:
        """Whether any region reaches `threshold`."""
        return any(self.classify(region) == "DCIS" for region in self.regions) if self.status == "ok" else None

    @property
    def invasive_flagged(self) -> bool | None:
        """Whether any region reaches `invasive_threshold`, whatever its DCIS score."""
        return any(map(self._is_invasive, self.regions)) if self.status == "ok" else None

    @property
    def any_flagged(self) -> bool:
        """Whether the slide is flagged as DCIS or as invasive carcinoma."""
        return bool(self.flagged or self.invasive_flagged)

    def classify(self, region: Region) -> Literal["DCIS", "Invasive", "Benign"]:
        """Return the class of `region`. DCIS takes precedence if it reaches both thresholds."""
        if self.threshold is not None and region.score >= self.threshold:
            return "DCIS"
        return "Invasive" if self._is_invasive(region) else "Benign"

    def save(
        self, directory: Path | str, settings: "OutputSettings | None" = None, *, patient: str | None = None
    ) -> Path:
        """Write the files that `gpudcis run` writes for a slide to `directory`, and return its path.

        By default, features.parquet is written too. Raises `InputError` if `directory` is not empty or not writable.
        """
        return _import_views().save_result(self, Path(directory), settings, patient)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the overview and the outlines, in level-0 pixels, on Matplotlib's `ax` or a new figure; return the axes.

        Raises `InputError` if the result has no `pictures`.
        """
        return _import_views().plot_result(self, ax)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return one row per region: the columns of regions.csv, `outline`, and the `features`.

        Raises `InputError` if the slide failed, since an empty table would read as a slide without lesions.
        """
        return _import_views().build_dataframe(self)

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """The regions as a GeoJSON feature collection in level-0 pixels. Raises `InputError` if the slide failed."""
        return _import_views().build_feature_collection(self)

    def _repr_html_(self) -> str:
        return _import_views().render_notebook_view(self)

    def _is_invasive(self, region: Region) -> bool:
        return self.invasive_threshold is not None and region.invasive_score >= self.invasive_threshold
