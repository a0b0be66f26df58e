"""Runs one job inside a worker process: analyse the slide or reuse its stored regions, then stage the files."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.batch.jobs import Job, Outcome, SlideInput
from gpudcis.batch.run_config import RunConfig
from gpudcis.batch.state.lineage import find_previous_result, has_same_content, inherit_details, read_specimen
from gpudcis.batch.state.metadata import ResultMetadata, read_metadata, write_metadata
from gpudcis.batch.state.row_bindings import drop_stale_row
from gpudcis.batch.state.store import sync_file
from gpudcis.batch.state.user_files import is_unmodified
from gpudcis.errors import InputError, SlideError
from gpudcis.report import load_result, write_result
from gpudcis.result import Result
from gpudcis.slides.dicom_identifiers import read_dicom_identifiers
from gpudcis.slides.digest import combine_digests, compute_file_digests
from gpudcis.utils.progress import ProgressCallback


class JobExecutor:
    """Holds a detector on `device`. Raises `InputError` if the device or the model cannot be used."""

    def __init__(self, config: RunConfig, device: str, thread_count: int) -> None:
        self.device = device
        self._config = config
        self._load_detector(thread_count)

    def run_job(self, job: Job, thread_count: int, progress: ProgressCallback) -> Outcome:
        """Write the job's result to its staging directory, using `thread_count` threads."""
        slide = job.slide
        if job.returns_result:
            return Outcome("analysed", result=self._analyse_slide(slide, thread_count, progress))
        if not job.final_error and _has_changed(slide):
            return Outcome("input_changed")
        with ThreadPoolExecutor(1) as pool:
            # Hashing overlaps the analysis, unless a stored result needs the digests first.
            get_file_digests = pool.submit(_try_compute_digests, slide.files).result
            slide = drop_stale_row(job.output_directory, slide, lambda: combine_digests(get_file_digests()))
            previous_name = stored = slide_digest = None
            if os.path.lexists(job.output_directory / slide.name):
                previous_name = find_previous_result(job.output_directory, slide, get_file_digests())
            if previous_name and (metadata := read_metadata(directory := job.output_directory / previous_name)):
                slide = inherit_details(slide, metadata, read_specimen(directory))
                if has_same_content(metadata, slide.files, get_file_digests()):
                    slide_digest = metadata.slide_digest  # Reviews refer to it, even in the form of release 0.1.0.
                    stored = None if job.final_error else self._load_reusable_result(slide, directory, metadata)
            analysis_key = self._config.compute_analysis_key(slide)
            if job.final_error:
                result = Result(slide.path, "failed", job.final_error, threshold=self._config.threshold)
            else:
                result = stored or self._analyse_slide(slide, thread_count, progress)
            progress("report", 1.0)
            self._stage_result(slide, result, job.staging_directory, get_file_digests(), slide_digest)
        if not job.final_error and (_has_changed(slide) or analysis_key != self._config.compute_analysis_key(slide)):
            return Outcome("input_changed")
        return Outcome("reused" if stored else "analysed", "", job.staging_directory, self.device, previous_name)

    def _analyse_slide(self, slide: SlideInput, thread_count: int, progress: ProgressCallback) -> Result:
        """Analyse `slide` with `thread_count` threads. Messages name a remote slide by its URL."""
        if thread_count != self._thread_count:
            self._load_detector(thread_count)
        try:
            options = self._config.get_analysis_options(slide)
        except SlideError as error:
            return Result(slide.path, "failed", str(error), threshold=self._config.threshold)
        result = self._detector.analyse(slide.path, progress=progress, **options)
        if slide.remote and result.error:
            return replace(result, error=result.error.replace(str(slide.path), slide.source))
        return result

    def _load_detector(self, thread_count: int) -> None:
        config, factory = self._config, self._config.detector_factory
        self._model = factory.inspect_model(config.model)
        if self._model.digest != config.model_digest:
            raise InputError(
                f"{config.model or 'the bundled model'}: the model changed during the batch "
                f"(digest {self._model.digest}, expected {config.model_digest}); run the command again"
            )
        self._detector = factory.create_detector(
            device=self.device,
            model=config.model,
            settings=config.settings,
            threshold=config.threshold,
            threads=thread_count,
        )
        self.device, self._thread_count = self._detector.device.name, thread_count

    def _load_reusable_result(self, slide: SlideInput, directory: Path, metadata: ResultMetadata) -> Result | None:
        """Return the stored result at the current threshold, if it is unedited and its analysis key is unchanged."""
        config = self._config
        if metadata.failed or metadata.analysis_key != config.compute_analysis_key(slide):
            return None
        if not all(is_unmodified(directory / name, metadata) for name in metadata.file_sizes):
            return None
        try:
            result = load_result(directory)
        except InputError:
            return None
        if "parquet" in config.settings.output.formats and result.regions and not result.features:
            return None
        return replace(result, path=slide.path, threshold=config.threshold)

    def _stage_result(
        self,
        slide: SlideInput,
        result: Result,
        directory: Path,
        part_digests: list[str],
        slide_digest: str | None,
    ) -> None:
        config, training_digests = self._config, self._model.training_slide_digests
        slide_digest = slide_digest or (combine_digests(part_digests) if part_digests else None)
        dicom = read_dicom_identifiers(slide.files)
        specimen = slide.specimen._replace(case=slide.specimen.case or (dicom or {}).get("accession_number"))
        directory.mkdir(parents=True)
        write_result(
            result,
            directory,
            config.settings.output,
            name=slide.name,
            slide_digest=slide_digest,
            source_url=slide.source if slide.remote else None,
            dicom=dicom,
            in_training_set=combine_digests(part_digests) in training_digests if training_digests else None,
            **specimen._asdict(),
        )
        paths = sorted(directory.iterdir())
        metadata = ResultMetadata(
            source=slide.source,
            fingerprint=slide.fingerprint,
            slide_digest=slide_digest,
            analysis_key=config.compute_analysis_key(slide),
            report_key=config.compute_report_key(replace(slide, specimen=specimen)),
            failed=result.status == "failed",
            file_sizes={path.name: path.stat().st_size for path in paths},
            file_digests={path.name: compute_file_digests([path])[0] for path in paths if path.is_file()},
            part_digests=tuple(part_digests),
            mpp=slide.mpp,
            result_id=uuid4().hex,
        )
        write_metadata(directory, metadata)
        for path in filter(Path.is_file, directory.iterdir()):
            sync_file(path)


def _has_changed(slide: SlideInput) -> bool:
    return not slide.remote and compute_fingerprint(slide.files) != slide.fingerprint


def _try_compute_digests(files: tuple[Path, ...]) -> list[str]:
    try:
        return compute_file_digests(files)
    except OSError:
        return []
