"""The model bundle: a directory with a JSON manifest, Treelite checkpoints and NumPy arrays. It contains no pickle."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationError

from gpudcis.config import format_validation_error
from gpudcis.config.analysis import DUCT_AND_REGION_SETTINGS, AnalysisSettings
from gpudcis.config.section import SettingsSection
from gpudcis.errors import InputError

if TYPE_CHECKING:
    from gpudcis.models.classifiers import RegionModel, TissueModel

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "bundled"
MANIFEST_FILE_NAME = "bundle.json"
ADAPTATION_ROLE = "adaptation"
NETWORK_ROLE = "network"

type FileName = Annotated[str, Field(pattern=r"^[a-z-]+\.[0-9a-f]{16}\.(tl\.xz|npz)$")]
"""`ROLE.HASH.EXTENSION`. The name contains the content hash, so the manifest's digest covers every file."""


class BundlePart(SettingsSection):
    """The fields shared by the separately trained parts of a bundle."""

    analysis: AnalysisSettings
    """The settings that the part was trained with."""
    record: dict[str, Any]
    """Training data, settings and metrics, printed in the model card."""
    files: dict[str, FileName]
    """File names by role, such as `middle` or `dcis-benign`."""
    slide_digests: tuple[str, ...] = ()
    """The content digests of the training slides, sorted. Format 1 has none."""


class TissuePart(BundlePart):
    """The superpixel forests: their output classes and input feature names, in column order."""

    classes: tuple[Literal["epithelium", "stroma", "lymphocytes", "necrosis"], ...]
    middle_features: tuple[str, ...]
    fine_features: tuple[str, ...]


class RegionPart(BundlePart):
    """The region classifier: its input feature names, in column order, and its default thresholds."""

    features: tuple[str, ...]
    threshold: float = Field(ge=0, le=1)
    invasive_threshold: float = Field(ge=0, le=1)


class BundleManifest(SettingsSection):
    """The content of `bundle.json`."""

    format: Literal[1, 2] = 2
    tissue: TissuePart
    regions: RegionPart | None
    """None only while the bundled model is being rebuilt."""
    network: BundlePart | None = None

    @property
    def parts(self) -> list[BundlePart]:
        """The parts that the bundle has."""
        return [part for part in (self.tissue, self.network, self.regions) if part]


@dataclass(frozen=True)
class Bundle:
    """A bundle directory with its parsed manifest. `digest` is the SHA-256 of `bundle.json`."""

    directory: Path
    manifest: BundleManifest
    digest: str

    @property
    def regions(self) -> RegionPart:
        """The region part. Raises `InputError` if the bundle has none."""
        if self.manifest.regions is None:
            raise InputError(
                f"{self.directory}: the model has no region classifier; use `train regions --from-scratch`"
            )
        return self.manifest.regions

    @property
    def analysis(self) -> AnalysisSettings:
        """The settings to run with: the tissue part's, with the region part's duct and region settings."""
        last_part = self.manifest.regions or self.manifest.tissue
        return self.manifest.tissue.analysis.model_copy(
            update=last_part.analysis.model_dump(include=set(DUCT_AND_REGION_SETTINGS))
        )

    @property
    def threshold(self) -> float:
        return self.regions.threshold

    @property
    def invasive_threshold(self) -> float:
        return self.regions.invasive_threshold

    @property
    def training_slide_digests(self) -> frozenset[str]:
        """The content digests of the slides that any part was trained on."""
        return frozenset(digest for part in self.manifest.parts for digest in part.slide_digests)

    def read_file(self, part: BundlePart, role: str) -> bytes:
        """Return the content of `part`'s file for `role`. Raises `InputError` if it is missing or fails its hash."""
        if role not in part.files:
            raise InputError(f"{self.directory / MANIFEST_FILE_NAME}: lists no file for {role}; copy or retrain it")
        path = self.directory / part.files[role]
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; copy the complete model directory") from error
        if path.name.split(".")[1] != (actual_hash := compute_content_hash(content)):
            raise InputError(f"{path}: corrupt file, with content hash {actual_hash}; copy or retrain the model")
        return content

    def load_tissue_model(self) -> "TissueModel":
        """Read the two superpixel forests, and the network if there is one."""
        from gpudcis.models.classifiers import TissueModel
        from gpudcis.models.network import TissueNetwork
        from gpudcis.models.trees import TreeEnsemble

        part = self.manifest.tissue
        middle, fine = (TreeEnsemble.from_bytes(self.read_file(part, role)) for role in ("middle", "fine"))
        network_part = self.manifest.network
        network = TissueNetwork.from_bytes(self.read_file(network_part, NETWORK_ROLE)) if network_part else None
        return TissueModel(part.classes, middle, fine, network)

    def load_region_model(self) -> "RegionModel":
        """Read the three pairwise classifiers, and the adaptation if there is one."""
        import numpy as np

        from gpudcis.models.adaptation import Adaptation
        from gpudcis.models.classifiers import CLASS_PAIRS, PairwiseClassifier, RegionModel
        from gpudcis.models.trees import TreeEnsemble

        part, classifiers = self.regions, {}
        for name in CLASS_PAIRS:
            role = f"{name}-boosting"
            boosting = TreeEnsemble.from_bytes(self.read_file(part, role)) if role in part.files else None
            classifiers[name] = PairwiseClassifier(dict(np.load(io.BytesIO(self.read_file(part, name)))), boosting)
        if ADAPTATION_ROLE not in part.files:
            return RegionModel(classifiers)
        return RegionModel(classifiers, Adaptation(**np.load(io.BytesIO(self.read_file(part, ADAPTATION_ROLE)))))


def compute_content_hash(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def load_bundle(directory: Path | str | None) -> Bundle:
    """Read the manifest in `directory`, or the bundled model's for None. Classifier files are read on demand.

    Raises `InputError` if the manifest is missing or invalid.
    """
    directory = BUNDLED_MODEL_DIRECTORY if directory is None else Path(directory)
    path = directory / MANIFEST_FILE_NAME
    try:
        content = path.read_bytes()
        return Bundle(directory, BundleManifest.model_validate_json(content), hashlib.sha256(content).hexdigest())
    except OSError as error:
        raise InputError(
            f"{directory}: no model here ({path.name}: {error.strerror}); give a directory written by `gpudcis train`"
        ) from error
    except ValidationError as error:
        raise InputError(f"{path}: not a model that this version can read: {format_validation_error(error)}") from error
