"""Finding and loading the result of each manifest entry."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from gpudcis.config.labels import LabelSettings
from gpudcis.errors import InputError
from gpudcis.evaluation.matching import SlideComparison, compare_result
from gpudcis.manifest import ManifestEntry
from gpudcis.report import load_result
from gpudcis.report.region_files import GEOJSON_FILE
from gpudcis.report.schema import RECORD_FILE, ResultRecord, iterate_records, read_record
from gpudcis.result import Result
from gpudcis.slides.digest import compute_slide_digest


class ResultLookup:
    """The results below `root`, the output directory of a run. Raises `InputError` if it does not exist."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root}: no such directory; give --results the output directory of `gpudcis run`")
        self._root = root
        self._compute_digest = cache(compute_slide_digest)

    def compare_entry(self, entry: ManifestEntry, settings: LabelSettings) -> SlideComparison:
        """Compare `entry` with its result; the status is `missing` if none can be loaded."""
        directory = self._find_directory(entry)
        if entry.annotations and entry.annotations.resolve() == (directory / GEOJSON_FILE).resolve():
            raise InputError(
                f"{entry.annotations}: a result cannot be evaluated against its own regions; "
                "export the corrected outlines to another directory"
            )
        needs_tissue_map = bool(entry.annotations or entry.mask)
        try:
            record = read_record(directory)
            if not self._is_result_of(entry.slide, directory, record):
                raise InputError(f"{directory}: is the result of another slide than {entry.slide}; run it again")
            result = load_result(directory, pictures=needs_tissue_map)
            if needs_tissue_map and result.status == "ok" and result.pictures is None:
                raise InputError(f"{directory}: the tissue map is missing; analyse the slide again")
        except InputError as error:
            return replace(compare_result(entry, Result(entry.slide, "failed", str(error)), settings), status="missing")
        if result.roi is not None:
            raise InputError(f"{directory}: covers only a region of interest; run the slide again without --roi")
        comparison = compare_result(entry, result, settings)
        return replace(comparison, result_directory=directory, in_training_set=record.in_training_set)

    def _find_directory(self, entry: ManifestEntry) -> Path:
        """Return the directory that a run of the manifest writes, else one that holds a result of the same file."""
        default = self._root / entry.name
        with suppress(InputError):
            if self._is_result_of(entry.slide, default, read_record(default)):
                return default
        matches = [
            directory
            for directory, record in self._results_by_path.get(os.path.realpath(entry.slide), [])
            if self._is_result_of(entry.slide, directory, record)
        ]
        if len(matches) > 1:
            raise InputError(f"{matches[0]} and {matches[1]} both hold {entry.name}; limit --results to one run")
        return matches[0] if matches else default

    def _is_result_of(self, slide: Path, directory: Path, record: ResultRecord) -> bool:
        """False if `slide` can be read and is other content than `record` describes; scanners reuse file names."""
        with suppress(OSError):
            is_unchanged = slide.stat().st_ctime_ns < (directory / RECORD_FILE).stat().st_mtime_ns
            if record.slide_digest and not (is_unchanged and os.path.realpath(slide) == os.path.realpath(record.path)):
                return self._compute_digest(slide) == record.slide_digest
        return True

    @cached_property
    def _results_by_path(self) -> dict[str, list[tuple[Path, ResultRecord]]]:
        results: dict[str, list[tuple[Path, ResultRecord]]] = {}
        for directory, record in iterate_records(self._root):
            results.setdefault(os.path.realpath(record.path), []).append((directory, record))
        return results
