"""The batch code's only access to the model, the detector and the GPU runtime."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gpudcis.pipeline.detector import Detector


class ModelInfo(NamedTuple):
    """What a batch must know of a model bundle without loading its classifiers."""

    digest: str
    threshold: float
    training_slide_digests: frozenset[str] = frozenset()


class DetectorFactory:
    """Creates detectors in worker processes. A replacement must be picklable, and importable by the workers."""

    def inspect_model(self, model: Path | None) -> ModelInfo:
        """Describe the bundle in `model` (None: the bundled model)."""
        from gpudcis.models.bundle import load_bundle

        bundle = load_bundle(model)
        return ModelInfo(bundle.digest, bundle.threshold, bundle.training_slide_digests)

    def create_detector(self, **options: Any) -> "Detector":
        """Return `Detector(**options)`."""
        from gpudcis.pipeline.detector import Detector

        return Detector(**options)

    def get_gpu_memory_bytes(self) -> tuple[int, ...]:
        """Return the total memory of each visible GPU."""
        from cupy.cuda import runtime

        return tuple(runtime.getDeviceProperties(index)["totalGlobalMem"] for index in range(runtime.getDeviceCount()))
