"""How models are fitted."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from gpudcis.config.section import SettingsSection

Classifier = Literal["logistic", "ridge", "svm", "boosting"]
ClassPair = Literal["dcis-benign", "invasive-benign", "invasive-dcis"]
FeatureSet = Literal["texture", "architecture", "additions", "network"]
PIXEL_FEATURE_SETS: tuple[FeatureSet, ...] = ("texture", "architecture", "additions")


class TrainingSettings(SettingsSection):
    """The `training` section."""

    augmented_copies: int = Field(default=3, ge=0, le=20)
    """Copies per slide, each with a random stain, blur, JPEG quality, scale and rotation."""
    classifiers: tuple[Classifier, ...] = Field(default=("logistic", "svm", "boosting"), min_length=1)
    """The region score is their mean. `logistic` is L1-regularized, and `ridge` is its L2-regularized counterpart."""
    features: tuple[FeatureSet, ...] = Field(default=("network",), min_length=1)
    """The paper's two sets of region features, this project's additions to them, and those from the network.

    For a base model without a network, the default is `PIXEL_FEATURE_SETS`.
    """
    prior_odds: dict[ClassPair, PositiveFloat] = Field(default_factory=dict)
    """The odds of each pair's first class that its scores are calibrated for; 1 for a pair that is not given."""
    network_steps: int = Field(default=10_000, ge=1, le=1_000_000)
    """Optimisation steps of `gpudcis train network`, each on 12 crops."""
    folds: int = Field(default=5, ge=2, le=20)
    seed: int = Field(default=0, ge=0)
    cache: Path | None = None
    """The feature cache's directory; by default `gpudcis/features` in the user's cache directory."""
    data: str = ""
    """For the model card: what the slides are, who made and labelled them, and their terms."""
