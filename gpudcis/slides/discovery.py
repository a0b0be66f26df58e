"""Finding slides in directories, and the files that make up each slide.

Whatever looks like a slide is listed, even if it cannot be read, so that it gets a failed result and is not skipped.
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from gpudcis.errors import SlideError

SLIDE_SUFFIXES = frozenset(
    {".avs", ".bif", ".czi", ".mrxs", ".ndpi", ".qptiff", ".scn", ".svs", ".svslide", ".vms", ".vmu", ".zarr"}
    | {".btf", ".dcm", ".dicom", ".tf2", ".tf8", ".tif", ".tiff"}
    | {".bmp", ".j2c", ".j2k", ".jfif", ".jp2", ".jpeg", ".jpf", ".jpg", ".jpx", ".png", ".webp"}
)
UNREADABLE_SUFFIXES = frozenset(
    {".csp", ".dmetrix", ".dzi", ".i2syntax", ".ibl", ".ims", ".isyntax", ".kfb", ".lif", ".mds", ".mdsx", ".nd2"}
    | {".oib", ".oir", ".ozx", ".rts", ".sdpc", ".szi", ".tmap", ".tron", ".vsi", ".zvi", ".zyp"}
    | {".avif", ".heic", ".jxl", ".jxr"}
)
ARCHIVE_SUFFIXES = frozenset({".7z", ".bz2", ".gz", ".lz4", ".rar", ".tar", ".tgz", ".xz", ".z", ".zip", ".zst"})
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
CZI_SIGNATURE = b"ZISRAWFILE"
WHOLE_SLIDE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
MRXS_INDEX_NAME = "Slidedat.ini"
RESULT_MARKER_NAME = ".receipt.json"
"""The file that identifies a result directory."""

DICOM_SUFFIXES = (".dcm", ".dicom")
_INDEX_SUFFIXES = (".mrxs", ".vms", ".vmu")
_TEMPORARY_SUFFIXES = (".crdownload", ".download", ".filepart", ".part", ".partial", ".temp", ".tmp")
_SIDECAR_SUFFIXES = (".csv", ".geojson", ".html", ".json", ".log", ".md5", ".ndpa", ".pdf", ".txt", ".xlsx", ".xml")
"""Files that are not opened to check whether they are slides."""
ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "#recycle", "#snapshot", "~snapshot")
_MAX_TAR_MEMBERS = 10
"""A tar archive has no index, so only its first members are examined."""


@dataclass(frozen=True, slots=True)
class DirectoryListing:
    """The slides directly in one directory, and the subdirectories to search."""

    slides: list[tuple[Path, ...]]
    """For each slide, its main file and then its companion files; for OME-Zarr, its directory and then its files."""
    subdirectories: list[Path]


@dataclass(frozen=True, slots=True)
class _FileContent:
    is_slide: bool = False
    series_uid: str | None = None


def get_suffix(path: Path) -> str:
    """Return the extension of `path` in lower case, ignoring spaces and dots after it."""
    return os.path.splitext(path.name.rstrip().rstrip(". "))[1].lower()  # noqa: PTH122 - the name is not a Path


def is_slide_name(path: Path) -> bool:
    """Return whether `path` has the name of a slide or a compressed slide, and not of a hidden or temporary file."""
    if is_hidden(path.name):
        return False
    suffix = get_suffix(path)
    if suffix in ARCHIVE_SUFFIXES:
        return is_slide_name(Path(path.name[: path.name.lower().rindex(suffix)]))
    return suffix in SLIDE_SUFFIXES or suffix in UNREADABLE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Return whether `name` is that of a hidden, temporary or operating-system file."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_dicom(path: Path) -> bool:
    """Return whether the file at `path` has the DICOM prefix. Raises `OSError`."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a directory that has Zarr metadata, or is named `*.zarr` and holds no result."""
    if get_suffix(path) == ".zarr":
        return os.path.isdir(path) and not os.path.lexists(path / RESULT_MARKER_NAME)  # noqa: PTH112 - never raises
    return any(os.path.lexists(path / name) for name in ZARR_METADATA_NAMES)


def list_slide_files(path: Path) -> list[Path]:
    """Return every file that makes up the slide at `path`, starting with `path`, which for OME-Zarr is a directory."""
    companions: Iterable[Path] = _list_hamamatsu_files(path)
    if path.is_dir():
        companions = _list_data_files(path) if is_zarr(path) else []
    elif path.suffix.lower() == ".mrxs":
        companions = _list_data_files(path.with_suffix(""))
    elif _inspect_file(path).series_uid:
        companions = next((files for files in group_dicom_series(path.parent.iterdir()) if path in files), [])
    return [path, *sorted(set(companions) - {path})]


def group_dicom_series(paths: Iterable[Path]) -> list[list[Path]]:
    """Group the whole-slide DICOM files among `paths` by series, each group sorted by path."""
    series: dict[str, list[Path]] = {}
    for path in sorted(paths):
        if series_uid := _inspect_file(path).series_uid:
            series.setdefault(series_uid, []).append(path)
    return list(series.values())


def list_directory(directory: Path) -> DirectoryListing:
    """List the slides directly in `directory`. A result directory has none. Raises `OSError`."""
    with os.scandir(directory) as scan:
        entries = {entry.name: _is_directory(entry) for entry in scan}
    if RESULT_MARKER_NAME in entries:
        return DirectoryListing([], [])
    if MRXS_INDEX_NAME in entries and not any(get_suffix(Path(name)) == ".mrxs" for name in entries):
        return DirectoryListing([(directory / MRXS_INDEX_NAME,)], [])  # The data directory of an absent MRXS file.
    paths = [directory / name for name, is_directory in sorted(entries.items()) if not is_directory]
    slides = [tuple(files) for files in group_dicom_series(paths)]
    index_paths = [path for path in paths if path.suffix.lower() in _INDEX_SUFFIXES and is_slide_name(path)]
    slides += [tuple(list_slide_files(path)) for path in index_paths]
    grouped_files = {file for files in slides for file in files}
    slides += [
        (path,) for path in paths if path not in grouped_files and (is_slide_name(path) or _inspect_file(path).is_slide)
    ]
    skipped_names = {path.stem for path in paths if get_suffix(path) == ".mrxs"}.union(_SYSTEM_DIRECTORIES)
    subdirectories = []
    for name, is_directory in sorted(entries.items()):
        if is_directory and not is_hidden(name) and name not in skipped_names:
            if is_zarr(directory / name):
                slides.append(tuple(list_slide_files(directory / name)))
            else:
                subdirectories.append(directory / name)
    return DirectoryListing(sorted(slides), subdirectories)


def walk_slides(directory: Path, visited: set[Path]) -> Iterator[tuple[Path, ...]]:
    """Yield the files of every slide below `directory`, skipping and extending the resolved paths in `visited`.

    Raises `SlideError` if a directory cannot be listed.
    """
    if (real_path := directory.resolve()) in visited:
        return
    visited.add(real_path)
    try:
        listing = list_directory(directory)
    except OSError as error:
        raise SlideError(f"{directory}: cannot look for slides there: {error.strerror}") from error
    yield from listing.slides
    for subdirectory in listing.subdirectories:
        yield from walk_slides(subdirectory, visited)


def find_slides(directory: Path) -> list[Path]:
    """Return the sorted slides below `directory`. A DICOM series is listed once, as its first file by name."""
    return sorted(files[0] for files in walk_slides(directory, set()))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link loop.
        return False


def _list_data_files(directory: Path) -> Iterator[Path]:
    for parent, _, names in directory.walk():
        yield from (parent / name for name in names if not is_hidden(name) or name.startswith(".z"))


def _list_hamamatsu_files(path: Path) -> list[Path]:
    """Return the files that a VMS or VMU index names; its JPEG files are not separate slides."""
    if path.suffix.lower() not in (".vms", ".vmu") or not path.is_file():
        return []
    values = {line.partition("=")[2].strip() for line in os.fsdecode(path.read_bytes()).splitlines()}
    return [other for other in path.parent.iterdir() if other.name in values and other != path]


def _inspect_file(path: Path) -> _FileContent:
    """Identify a file by its content, unless its name is conclusive. Archives name DICOM files by a number or a UID."""
    suffix = get_suffix(path)
    is_conclusive = suffix in (*_SIDECAR_SUFFIXES, *_TEMPORARY_SUFFIXES) or is_slide_name(path) or is_hidden(path.name)
    try:
        if (is_conclusive and (suffix not in DICOM_SUFFIXES or is_hidden(path.name))) or not path.is_file():
            return _FileContent()
        status = path.stat()
        return _read_content(path, status.st_size, status.st_mtime_ns)
    except OSError:
        return _FileContent()


@lru_cache(maxsize=1 << 16)
def _read_content(path: Path, size: int, mtime_ns: int) -> _FileContent:
    """`size` and `mtime_ns` are only part of the cache key: a watched directory is listed repeatedly."""
    if get_suffix(path) in ARCHIVE_SUFFIXES:
        return _FileContent(is_slide=any(is_slide_name(Path(part)) for part in _list_member_names(path)))
    with path.open("rb") as file:
        start = file.read(132)
        if start[128:] != b"DICM":
            return _FileContent(is_slide=start.startswith((*TIFF_SIGNATURES, *JPEG2000_SIGNATURES, CZI_SIGNATURE)))
        from pydicom.filereader import read_partial

        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                header = read_partial(file, stop_when=lambda tag, *_: tag > 0x0020000E)
                sop_class = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
                if sop_class != WHOLE_SLIDE_SOP_CLASS:
                    return _FileContent()
                return _FileContent(is_slide=True, series_uid=str(header.SeriesInstanceUID))
        except Exception:  # pydicom has no one error for a damaged file; opening the slide will report the cause.
            return _FileContent(is_slide=True)


def _list_member_names(path: Path) -> set[str]:
    """Return the file and directory names in a zip or tar archive; none if it is neither."""
    import tarfile
    import zipfile

    try:
        if get_suffix(path) == ".zip":
            with zipfile.ZipFile(path) as zip_file:
                return {part for name in zip_file.namelist() for part in name.split("/")}
        names: set[str] = set()
        with tarfile.open(path) as tar_file:
            for member in islice(tar_file, _MAX_TAR_MEMBERS):
                names.update(member.name.split("/"))
                if member.size > 1 << 20:  # To skip it would mean to decompress it.
                    break
        return names
    except (zipfile.BadZipFile, tarfile.TarError, EOFError):
        return set()
