"""Polls an inbox directory, because network file systems deliver no file events.

Every poll checks each directory's timestamps, which reveal new files, and the slides that are still arriving. A full
scan also checks every file, which reveals a file that was overwritten; the larger the inbox, the rarer the full scans.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpudcis.batch.discovery.completeness import get_incomplete_reason
from gpudcis.batch.discovery.watcher import InboxManifests, TableFile, Watcher
from gpudcis.batch.fingerprints import compute_fingerprint, read_file_state
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.state import metadata
from gpudcis.batch.state.store import STATE_DIRECTORY_NAME
from gpudcis.config.batch import BatchSettings
from gpudcis.manifest import MANIFEST_SUFFIXES, read_manifest
from gpudcis.slides.discovery import is_hidden, list_directory

_FULL_SCAN_CPU_FRACTION = 0.015
"""Of one core."""


@dataclass(slots=True)
class _TrackedSlide:
    slide: SlideInput
    last_change_time: float
    is_reported: bool = False


@dataclass(slots=True)
class _TrackedDirectory:
    timestamps: tuple[int, int] | None = None
    entries_hash: int | None = None
    slides: dict[str, _TrackedSlide] = field(default_factory=dict)
    subdirectories: list[str] = field(default_factory=list)
    tables: dict[str, TableFile] = field(default_factory=dict)
    has_arriving_slides: bool = False


class DirectoryWatcher(Watcher):
    """Reports each slide below `inbox` once its files are stable and complete.

    `known_fingerprints` maps names to the fingerprints of earlier outcomes: those slides are reported without delay.
    """

    def __init__(
        self, inbox: Path, output_directory: Path, settings: BatchSettings, known_fingerprints: Mapping[str, str | None]
    ) -> None:
        super().__init__(os.path.abspath(inbox), settings.poll_s, settings.time_limit_s)  # noqa: PTH100
        self._output_directory, self._settings = output_directory, settings
        self._known_fingerprints = known_fingerprints
        self._manifests = InboxManifests(settings.settle_s)
        self._directories: dict[str, _TrackedDirectory] = {}
        self._next_full_scan_time = 0.0

    def poll(self) -> None:
        start_time, start_cpu_time = time.monotonic(), time.thread_time()
        requested_names = {self._requested_names.popleft() for _ in range(len(self._requested_names))}
        is_full_scan = start_time >= self._next_full_scan_time or bool(requested_names)
        checked, listed, errors = self._walk_directories(is_full_scan=is_full_scan)
        tables = {name: file for directory in self._directories.values() for name, file in directory.tables.items()}
        if self._manifests.update_tables(tables):
            checked = listed = list(self._directories.values())
        for directory in listed:
            self._apply_manifests(directory)
        arriving: dict[str, str] = {}
        for directory in checked:
            arriving |= self._report_slides(directory, requested_names, is_full_scan=is_full_scan)
        self.arriving, self._problem, self._known_fingerprints = arriving, next(iter(errors.values()), None), {}
        self._set_errors(errors | self._manifests.get_errors())
        if is_full_scan:
            delay_s = (time.thread_time() - start_cpu_time) / _FULL_SCAN_CPU_FRACTION
            # A scan that had to list directories cost more than the next one will.
            self._next_full_scan_time = start_time + (min(30, delay_s) if listed else delay_s)

    def _walk_directories(
        self, *, is_full_scan: bool
    ) -> tuple[list[_TrackedDirectory], list[_TrackedDirectory], dict[str, str]]:
        """Return the directories that were checked, those that were listed again, and the errors by name."""
        directories, checked, listed, errors = {}, [], [], {}
        visited_inodes: set[tuple[int, int]] = set()
        with suppress(OSError):  # The output directory may be inside the inbox.
            visited_inodes.add(((status := self._output_directory.stat()).st_dev, status.st_ino))
        pending_paths = [self.location]
        while pending_paths:
            path = pending_paths.pop()
            directory = self._directories.get(path) or _TrackedDirectory()
            try:
                status = os.stat(path)  # noqa: PTH116 - strings are several times faster than `Path`, here and below
                if status.st_ino and (status.st_dev, status.st_ino) in visited_inodes:  # Links can form a cycle.
                    continue
                visited_inodes.add((status.st_dev, status.st_ino))
                timestamps = (status.st_mtime_ns, status.st_ctime_ns)
                if is_full_scan or directory.has_arriving_slides or timestamps != directory.timestamps:
                    if self._refresh_directory(path, directory):
                        listed.append(directory)
                    directory.timestamps = timestamps
                    checked.append(directory)
            except OSError as error:
                directory.timestamps = None
                if path == self.location or not isinstance(error, FileNotFoundError):
                    errors[self._get_prefix(path) or "./"] = f"cannot list the slides in {path}: {error.strerror}"
            directories[path] = directory
            pending_paths += reversed(directory.subdirectories)
            self._last_progress_time = time.monotonic()
        self._directories = directories
        return checked, listed, errors

    def _get_prefix(self, path: str) -> str:
        return f"{path[len(self.location) :]}/".lstrip("/")

    def _refresh_directory(self, path: str, directory: _TrackedDirectory) -> bool:
        """List the directory again if any entry changed, and return whether one did."""
        paths = (tracked.slide.path for tracked in directory.slides.values() if len(tracked.slide.files) != 1)
        entries_hash = _hash_entries(path) + sum(map(_hash_data_directory, paths))
        if entries_hash == directory.entries_hash:
            return False
        listing, prefix, slides = list_directory(Path(path)), self._get_prefix(path), {}
        for files in listing.slides:
            slide = SlideInput(prefix + files[0].name, files, compute_fingerprint(files))
            tracked = directory.slides.get(slide.name)
            is_unchanged = tracked and tracked.slide.fingerprint == slide.fingerprint
            slides[slide.name] = tracked if tracked and is_unchanged else _TrackedSlide(slide, time.monotonic())
        directory.tables = {prefix + table_path.name: file for table_path, file in _list_tables(Path(path))}
        directory.entries_hash, directory.slides = entries_hash, slides
        directory.subdirectories = list(map(str, listing.subdirectories))
        return True

    def _apply_manifests(self, directory: _TrackedDirectory) -> None:
        for name, tracked in directory.slides.items():
            files = tracked.slide.files
            slide = self._manifests.apply_entry(
                SlideInput(name, files, tracked.slide.fingerprint), _list_aliases(files)
            )
            if slide != tracked.slide:  # The manifest may be half written, so the slide must be stable again.
                directory.slides[name] = _TrackedSlide(slide, time.monotonic())

    def _report_slides(
        self, directory: _TrackedDirectory, requested_names: set[str], *, is_full_scan: bool
    ) -> dict[str, str]:
        """Report the slides that are ready, and return the wait reason of each other slide."""
        arriving = {}
        for name, tracked in directory.slides.items():
            if tracked.is_reported:
                if name in requested_names or (is_full_scan and not self._has_result(name)):
                    self._ready.append(tracked.slide)
            elif reason := self._get_wait_reason(tracked):
                arriving[name] = reason
            else:
                tracked.is_reported = True
                self._ready.append(tracked.slide)
        directory.has_arriving_slides = bool(arriving)
        return arriving

    def _has_result(self, name: str) -> bool:
        return os.access(f"{self._output_directory}/{name}/{metadata.FILE_NAME}", os.F_OK)

    def _get_wait_reason(self, tracked: _TrackedSlide) -> str | None:
        slide = tracked.slide
        if self._known_fingerprints.get(slide.name) == slide.fingerprint:
            return None
        self._last_progress_time = time.monotonic()
        unchanged_s = self._last_progress_time - tracked.last_change_time
        if unchanged_s < self._settings.settle_s:
            return "is new or still changing"
        return get_incomplete_reason(slide.files) if unchanged_s < self._settings.stall_s else None


def _list_tables(directory: Path) -> Iterator[tuple[Path, TableFile]]:
    paths = list(directory.iterdir())
    if any(path.name in (metadata.FILE_NAME, STATE_DIRECTORY_NAME) for path in paths):  # Results are not manifests.
        return
    for path in paths:
        if path.suffix.lower() in MANIFEST_SUFFIXES and not is_hidden(path.name) and not os.path.isdir(path):  # noqa: PTH112
            state = read_file_state(path)
            yield path, TableFile(str(state), state[1] / 1e9, partial(read_manifest, path))


def _list_aliases(files: tuple[Path, ...]) -> Iterator[str]:
    """Yield the paths by which a manifest can name a slide: any of its files, or the directory of a DICOM series."""
    for directory in (files[0].parent, files[0].parent.resolve()):
        yield from (str(directory / path.name) for path in files if path.parent == files[0].parent)
        yield str(directory)


def _hash_entries(path: str) -> int:
    """Hash the names, sizes and timestamps of the entries of a directory."""
    total = 0
    with os.scandir(path) as entries:
        for entry in entries:
            total += hash(entry.name)
            with suppress(OSError):
                status = entry.stat()
                total += hash((entry.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return total


def _hash_data_directory(slide_path: Path) -> int:
    """Hash everything below an OME-Zarr slide, or below the data directory of an MRXS slide; 0 for other slides."""
    root = slide_path.with_suffix("") if slide_path.suffix.lower() == ".mrxs" else slide_path
    with suppress(OSError):
        return sum(_hash_entries(str(path)) for path, _, _ in root.walk())
    return 0
