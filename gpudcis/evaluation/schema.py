"""The content of metrics.json; docs/evaluation.md defines each field.

A metric that the labels cannot give is None, as is its `_ci95` interval.
"""

from pydantic import BaseModel, ConfigDict

from gpudcis.manifest import Label

FORMAT_VERSION = 1

type Interval = tuple[float, float] | None


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class SlideCounts(_Record):
    """The manifest's slides by status."""

    total: int
    ok: int
    no_tissue: int
    failed: int
    missing: int


class UnanalysedSlide(_Record):
    """A slide without a finding."""

    slide: str
    label: Label | None
    status: str
    error: str | None


class LesionMetrics(_Record):
    """Over the outlined DCIS lesions."""

    count: int
    found: int
    flags_outside: int
    sensitivity: float | None
    sensitivity_ci95: Interval
    dice: float | None
    dice_ci95: Interval


class EpitheliumMetrics(_Record):
    """Over the slides that have a mask."""

    slides: int
    dice: float | None
    dice_ci95: Interval
    mean_dice: float | None
    mean_dice_ci95: Interval


class _ClassificationMetrics(_Record):
    auc: float | None
    auc_ci95: Interval
    sensitivity: float | None
    sensitivity_ci95: Interval
    specificity: float | None
    specificity_ci95: Interval


class InvasiveMetrics(_ClassificationMetrics):
    """Invasive slides against negative slides."""

    slides: int
    flagged_as_dcis: float | None
    flagged_as_dcis_ci95: Interval
    flagged_at_all: float | None
    flagged_at_all_ci95: Interval


class RocPoints(_Record):
    """The points of a ROC curve, as columns."""

    false_positive_rate: list[float]
    sensitivity: list[float]


class FrocPoints(_Record):
    """The points of a FROC curve, as columns."""

    threshold: list[float]
    false_positives_per_slide: list[float]
    sensitivity: list[float]


class FrocMetrics(_Record):
    """Sensitivities keyed by false positives per slide, and the whole curve."""

    sensitivity: dict[str, float]
    sensitivity_ci95: dict[str, Interval]
    curve: FrocPoints


class Metrics(_ClassificationMetrics):
    """Every metric of one set of slides. The top-level ones compare DCIS slides with negative slides."""

    false_positives_per_slide: float | None
    false_positives_per_slide_ci95: Interval
    lesions: LesionMetrics
    epithelium: EpitheliumMetrics
    invasive: InvasiveMetrics
    lesion_froc: FrocMetrics | None
    slide_froc: FrocMetrics | None
    roc: RocPoints | None


class EvaluationRecord(Metrics):
    """The metrics of the analysed slides, with an account of all slides."""

    format: int
    slides: SlideCounts
    not_analysed: list[UnanalysedSlide]
    labels: dict[str, int]
    patients: int
    bootstrap_draws: int
    models: list[str]
    thresholds: list[float]
    not_analysed_as_errors: Metrics | None
    training_slides: list[str] = []
    """Left out of every metric and of `slides`, because the model was trained on them."""
    training_patient_slides: list[str] = []
    """Included, although their patient has a slide in `training_slides`."""
    unchecked_slides: int = 0
    """The analysed slides whose model does not list its training slides."""
    ignored_regions: int = 0
