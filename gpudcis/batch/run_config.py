"""The options of a batch, and the keys that decide which stored results are still valid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gpudcis import __version__
from gpudcis.batch.fingerprints import compute_key
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.workers.factory import DetectorFactory
from gpudcis.config import Settings
from gpudcis.errors import InputError, SlideError
from gpudcis.slides.digest import compute_file_digests


@dataclass(frozen=True)
class RunConfig:
    """Everything except the slide that determines a result. It is pickled and sent to each worker."""

    settings: Settings
    device: str
    model: Path | None
    model_digest: str
    threshold: float
    default_mpp: float | None = None
    """The pixel size (µm) of slides whose files give none."""
    roi: Path | None = None
    """An annotation file with the region of interest, or a directory with one for each slide."""
    detector_factory: DetectorFactory = field(default_factory=DetectorFactory)

    def get_analysis_options(self, slide: SlideInput) -> dict[str, Any]:
        """Return the keyword arguments of `Detector.analyse`. Raises `SlideError` if `roi` has no file for `slide`."""
        options: dict[str, Any] = {"mpp": slide.mpp, "default_mpp": None if slide.mpp else self.default_mpp}
        if self.roi:
            from gpudcis.annotations.roi import find_roi_file, read_roi

            options["roi"] = partial(read_roi, find_roi_file(self.roi, slide.name))
        return options

    def compute_analysis_key(self, slide: SlideInput) -> str:
        """Return the key whose change requires a new analysis."""
        mpp = slide.mpp or (self.default_mpp and {"default": self.default_mpp})
        return compute_key(self.model_digest, self._custom_settings["analysis"], mpp, *self._hash_roi(slide))

    def compute_report_key(self, slide: SlideInput) -> str:
        """Return the key whose change only requires writing the files again from the stored regions."""
        return compute_key(self.threshold, self._custom_settings["output"], slide.name, *_list_identifiers(slide))

    def compute_result_key(self, slide: SlideInput) -> str:
        """Return the key under which a successful result is skipped."""
        return compute_key(slide.fingerprint, self.compute_analysis_key(slide), self.compute_report_key(slide))

    def compute_attempt_key(self, slide: SlideInput) -> str:
        """Return the key under which a failed slide is skipped."""
        return compute_key(
            slide.fingerprint, self.compute_analysis_key(slide), *_list_identifiers(slide), self.device, __version__
        )

    def _hash_roi(self, slide: SlideInput) -> list[str | None]:
        if not self.roi:
            return []
        from gpudcis.annotations.roi import find_roi_file

        try:
            return [*compute_file_digests([find_roi_file(self.roi, slide.name)])]
        except (OSError, SlideError):
            return [None]

    @cached_property
    def _custom_settings(self) -> dict[str, Any]:
        # Defaults are excluded, so that a setting added by a later release does not invalidate stored results.
        values = self.settings.model_dump(mode="json", exclude_defaults=True)
        return {
            "analysis": {section: values.get(section) or {} for section in ("analysis", "reading", "quality")},
            "output": values.get("output") or {},
        }


def _list_identifiers(slide: SlideInput) -> Sequence[str | None]:
    """Omit an absent case and block, so that the keys of release 0.1.0 stay valid."""
    return slide.specimen if slide.specimen.case or slide.specimen.block else [slide.specimen.patient]


def create_run_config(
    settings: Settings,
    *,
    device: str = "auto",
    model: Path | None = None,
    threshold: float | None = None,
    mpp: float | None = None,
    roi: Path | None = None,
    detector_factory: DetectorFactory | None = None,
) -> RunConfig:
    """Resolve the model's digest and default threshold. Raises `InputError` for an invalid `model` or `roi`."""
    detector_factory = detector_factory or DetectorFactory()
    if roi and not (roi.is_file() or roi.is_dir()):
        raise InputError(f"{roi}: no such file or directory; name an annotation file, or a directory of them")
    model_info = detector_factory.inspect_model(model)
    threshold = model_info.threshold if threshold is None else threshold
    if settings.remote.store_annotations and "dicom" not in settings.output.formats:
        output = settings.output.model_copy(update={"formats": (*settings.output.formats, "dicom")})
        settings = settings.model_copy(update={"output": output})
    return RunConfig(
        settings,
        device,
        model and model.absolute(),
        model_info.digest,
        threshold,
        mpp,
        roi and roi.absolute(),
        detector_factory,
    )
