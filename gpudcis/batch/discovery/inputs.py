"""Resolves command-line inputs to slides, each with a unique result directory."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from gpudcis.batch.fingerprints import compute_fingerprint, compute_key
from gpudcis.batch.jobs import SlideInput, Specimen
from gpudcis.batch.state.lineage import parse_superseded_name
from gpudcis.batch.state.metadata import read_metadata
from gpudcis.batch.state.store import RESERVED_NAMES
from gpudcis.batch.transfer.outage import retry_during_outage
from gpudcis.errors import InputError
from gpudcis.manifest import MANIFEST_SUFFIXES, ManifestEntry, read_manifest
from gpudcis.remote import find_slide, open_source
from gpudcis.remote.base import RemoteNotFoundError, RemoteSlide
from gpudcis.slides.digest import list_content_files
from gpudcis.slides.discovery import is_slide_name, is_zarr, walk_slides
from gpudcis.utils.urls import is_url

_MAX_MISSING_WITH_DIRECTORY = 100
"""Further missing slides get only a row in the worklist: a manifest with a wrong base path can list 200,000."""


def collect_slides(inputs: Sequence[Path | str], output_directory: Path, outage_limit_s: float = 0) -> list[SlideInput]:
    """Return the slides of `inputs` (files, directories, manifests and URLs) in order, without duplicates.

    Raises `InputError` if an input has no slides, if a result directory conflicts with another file, or if a remote
    service is unavailable for `outage_limit_s`.
    """
    slides: dict[tuple[str, frozenset[Path] | str], SlideInput] = {}
    for source in inputs:
        if is_url(source):
            expanded = _expand_url(str(source), outage_limit_s)
        else:
            expanded = _expand_path(Path(os.path.abspath(source)), output_directory, outage_limit_s)  # noqa: PTH100 - keeps a link's name
        for slide in expanded:
            # Any file of a DICOM series denotes the whole series.
            key = (slide.name.rpartition("/")[0], frozenset(slide.files) or slide.source)
            if key not in slides or slide.mpp or any(slide.specimen):
                slides[key] = slide
    named_slides, missing_count = _disambiguate_names(list(slides.values())), 0
    for index, slide in enumerate(named_slides):
        _check_result_directory(slide, output_directory)
        if slide.files and not os.path.lexists(slide.path):
            missing_count += 1
            if missing_count > _MAX_MISSING_WITH_DIRECTORY:
                named_slides[index] = replace(slide, error=f"{slide.path}: no such file; check the path")
    return named_slides


def create_local_input(name: str, path: Path) -> SlideInput:
    """Return the slide at `path`, which need not exist, with the result directory `name`."""
    files = list_input_files(path)
    return SlideInput(name, files, compute_fingerprint(files))


def create_remote_input(slide: RemoteSlide) -> SlideInput:
    """Return the input for a listed remote `slide`."""
    return SlideInput(slide.name, (), compute_remote_fingerprint(slide), remote=slide)


def compute_remote_fingerprint(slide: RemoteSlide) -> str:
    """Return a digest that changes when any part of `slide` is added, removed or replaced."""
    return compute_key(sorted((part.identifier, part.version, part.size_bytes) for part in slide.parts))


def apply_manifest_entry(slide: SlideInput, entry: ManifestEntry) -> SlideInput:
    """Return `slide` with the pixel size and the specimen identifiers of `entry`."""
    specimen = Specimen(entry.explicit_patient, entry.case, entry.block)
    return replace(slide, mpp=entry.mpp, specimen=specimen, inherits_mpp=False)


def check_directories_differ(input_directory: Path, output_directory: Path) -> None:
    """Raise `InputError` if both paths are the same directory."""
    if input_directory.resolve() == output_directory.resolve():
        raise InputError(
            f"{output_directory}: the output directory cannot be the directory of slides; "
            f"use another, such as {output_directory / 'results'}"
        )


def list_input_files(path: Path) -> tuple[Path, ...]:
    """Return `path` followed by the other files of its slide."""
    try:
        return tuple(list_content_files(path)) if os.path.lexists(path) else (path,)
    except OSError:  # Opening the slide reports the error.
        return (path,)


def _expand_path(path: Path, output_directory: Path, outage_limit_s: float) -> list[SlideInput]:
    if os.path.isdir(path) and not is_zarr(path):  # noqa: PTH112 - never raises
        return _expand_directory(path, output_directory)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return [_resolve_entry(entry, outage_limit_s) for entry in read_manifest(path)]
    if not is_slide_name(path) and not os.path.lexists(path):
        raise InputError(f"{path}: no such file or directory")
    return [create_local_input(path.name, path)]


def _expand_directory(directory: Path, output_directory: Path) -> list[SlideInput]:
    check_directories_differ(directory, output_directory)
    slides = [
        SlideInput(files[0].relative_to(directory).as_posix(), files, compute_fingerprint(files))
        for files in walk_slides(directory, {output_directory.resolve()})
    ]
    if not slides:
        raise InputError(f"{directory}: contains no slides; name a slide, a directory of slides or a CSV manifest")
    return slides


def _expand_url(url: str, outage_limit_s: float) -> list[SlideInput]:
    source = open_source(url)
    listing = retry_during_outage(source.list_slides, outage_limit_s)
    if url.lower().endswith(MANIFEST_SUFFIXES) and len(listing.tables) == 1:
        entries = retry_during_outage(partial(source.read_manifest, *listing.tables.values()), outage_limit_s)
        return [_resolve_entry(entry, outage_limit_s) for entry in entries]
    if not listing.slides:
        raise InputError(f"{source.display_url}: no slides found there; check the URL")
    return [create_remote_input(slide) for slide in listing.slides]


def _resolve_entry(entry: ManifestEntry, outage_limit_s: float) -> SlideInput:
    if not entry.url:
        return apply_manifest_entry(create_local_input(entry.name, entry.slide), entry)
    try:
        remote = retry_during_outage(partial(find_slide, entry.url), outage_limit_s)
    except RemoteNotFoundError as error:
        slide = replace(
            create_remote_input(RemoteSlide(open_source(entry.url).display_url, entry.name)), error=str(error)
        )
    else:
        # A DICOMweb series has the same name whether a search or a manifest found it.
        slide = create_remote_input(replace(remote, name=entry.name) if remote.url.startswith("s3:") else remote)
    return apply_manifest_entry(slide, entry)


def _disambiguate_names(slides: list[SlideInput]) -> list[SlideInput]:
    """Prefix equal names with parent directories until all names differ."""
    while True:
        indexes_by_name = defaultdict(list)
        for index, slide in enumerate(slides):
            indexes_by_name[slide.name].append(index)
        duplicates = [index for indexes in indexes_by_name.values() if len(indexes) > 1 for index in indexes]
        if not duplicates:
            return slides
        longer_names = {
            index: "/".join(_split_source(slides[index])[-slides[index].name.count("/") - 2 :]) for index in duplicates
        }
        if all(slides[index].name == name for index, name in longer_names.items()):
            raise InputError(f"{slides[duplicates[0]].source}: is named twice in different ways; name it once")
        slides = [replace(slide, name=longer_names.get(index, slide.name)) for index, slide in enumerate(slides)]


def _split_source(slide: SlideInput) -> list[str]:
    return ["_up" if part == ".." else part for part in PurePosixPath(slide.source).parts[1:]]


def _check_result_directory(slide: SlideInput, output_directory: Path) -> None:
    directory = output_directory / slide.name
    if slide.name.partition("/")[0] in RESERVED_NAMES or parse_superseded_name(slide.name):
        raise InputError(f"{slide.source}: its result directory {directory} has a reserved name; rename the slide")
    if os.path.isfile(directory) or str(directory.absolute()) == slide.source:  # noqa: PTH113 - never raises
        raise InputError(f"{directory}: exists and is not a result directory; use another output directory")
    metadata = read_metadata(directory) if slide.files else None
    if metadata and not metadata.failed and _are_different_files(Path(metadata.source), slide.path):
        raise InputError(
            f"{directory}: holds the result of another slide, {metadata.source}; "
            "use another output directory, or remove the result"
        )


def _are_different_files(first: Path, second: Path) -> bool:
    """Return whether both files exist and their contents differ."""
    try:
        return (
            first != second
            and first.is_file()
            and not first.samefile(second)
            and not filecmp.cmp(first, second, shallow=False)
        )
    except OSError:
        return False
