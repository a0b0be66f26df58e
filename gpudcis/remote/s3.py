"""S3-compatible object storage, with the standard AWS credential chain and endpoint variables."""

import errno
import io
import os
import posixpath
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from botocore.exceptions import ClientError, NoCredentialsError, ParamValidationError, PartialCredentialsError
from s3fs import S3FileSystem

from gpudcis.errors import InputError
from gpudcis.manifest import MANIFEST_SUFFIXES, ManifestEntry, read_manifest
from gpudcis.remote.base import (
    TIMEOUT_S,
    RemoteError,
    RemoteListing,
    RemoteNotFoundError,
    RemotePart,
    RemoteSlide,
    RemoteUnavailableError,
    create_status_error,
)
from gpudcis.slides.discovery import (
    DICOM_SUFFIXES,
    RESULT_MARKER_NAME,
    WHOLE_SLIDE_SOP_CLASS,
    ZARR_METADATA_NAMES,
    get_suffix,
    is_hidden,
    is_slide_name,
)
from gpudcis.utils.tables import MAX_BYTES

_HEADER_BYTES = 1 << 16
_CHUNK_BYTES = 16 << 20
_INDEX_SUFFIXES = (".vms", ".vmu")


class S3Source:
    """A `RemoteSource` for the object or prefix at `url`. It can also write below the prefix."""

    def __init__(self, url: str) -> None:
        # Keys are literal, as in the AWS command line: `?`, `#` and `%` have no special meaning.
        self._root = url.partition("://")[2].rstrip("/")
        self.display_url = f"s3://{self._root}"
        if "X-Amz-" in url or "AWSAccessKeyId=" in url:
            raise InputError("an s3:// URL contains a signature; give credentials in the AWS environment variables")

    def list_slides(self) -> RemoteListing:
        root, parent = self._root, posixpath.dirname(self._root)
        with _translate_errors(self.display_url):
            objects = _list_objects(root)
            if set(objects) != {root}:
                return _group_objects(objects, parent if _is_zarr(root, objects) else root)
            if _get_suffix(root) == ".mrxs":
                objects |= _list_objects(root[: -len(".mrxs")])
            elif _may_be_dicom(root) or _get_suffix(root) in _INDEX_SUFFIXES:
                objects |= _convert_listing(_get_filesystem().ls(parent, detail=True))
            listing = _group_objects(objects, parent)
        name = _build_name(root, parent)
        slides = [slide for slide in listing.slides if objects[root] in slide.parts]
        if name in listing.tables:
            return RemoteListing([], {name: objects[root]})
        return RemoteListing(slides or [RemoteSlide(self.display_url, name, (objects[root],))], {})

    def download_slide(self, slide: RemoteSlide, directory: Path) -> Path:
        main_key = slide.url.removeprefix("s3://")
        parent = posixpath.dirname(main_key)
        for part in slide.parts:
            _download_object(part, directory / _build_name(part.identifier, parent))
        return directory / _build_name(main_key, parent)

    def read_manifest(self, table: RemotePart) -> list[ManifestEntry]:
        url = f"s3://{table.identifier}"
        if table.size_bytes > MAX_BYTES:
            raise InputError(
                f"{url}: {table.size_bytes:,} bytes exceed the limit of {MAX_BYTES:,} for a table; split it"
            )
        with tempfile.TemporaryDirectory(prefix="gpudcis-") as directory:
            # At the key's own depth, rows that start with `..` stay below the temporary directory.
            root = Path(directory).resolve()
            _download_object(table, path := root / _build_name(table.identifier, ""))
            try:
                entries = read_manifest(path)
            except InputError as error:
                raise InputError(str(error).replace(str(path), url)) from None
        return [
            replace(entry, url=f"s3://{entry.slide.relative_to(root)}")
            if not entry.url and entry.slide.is_relative_to(root)
            else entry
            for entry in entries
        ]

    def read_object(self, name: str) -> bytes | None:
        """Return the content of the object `name` below the prefix, or None if it does not exist."""
        with suppress(RemoteNotFoundError), _translate_errors(self.display_url):
            return _get_filesystem().cat_file(f"{self._root}/{name}")
        return None

    def upload_file(self, path: Path, name: str, content_type: str) -> None:
        """Store the local file `path` as the object `name` below the prefix."""
        with _translate_errors(self.display_url):
            _get_filesystem().put_file(str(path), f"{self._root}/{name}", ContentType=content_type)

    def copy_object(self, name: str, new_name: str) -> None:
        """Copy the object `name`, if it exists, on the server."""
        with suppress(RemoteNotFoundError), _translate_errors(self.display_url):
            _get_filesystem().cp_file(f"{self._root}/{name}", f"{self._root}/{new_name}")

    def delete_object(self, name: str) -> None:
        """Delete the object `name`, if it exists."""
        with _translate_errors(self.display_url):
            _get_filesystem().rm_file(f"{self._root}/{name}")


@cache
def _get_filesystem() -> S3FileSystem:
    config = {"connect_timeout": TIMEOUT_S, "read_timeout": TIMEOUT_S, "retries": {"total_max_attempts": 1}}
    filesystem = S3FileSystem(
        config_kwargs=config, use_listings_cache=False, skip_instance_cache=True, max_concurrency=4
    )
    filesystem.retries = 2  # Callers retry longer outages themselves, and report them.
    return filesystem


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (NoCredentialsError, PartialCredentialsError):
        raise RemoteError(f"{url}: no AWS credentials found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
    except Exception as error:  # s3fs, botocore and aiohttp each raise their own exception types.
        cause = error if isinstance(error, ClientError) else error.__cause__
        if isinstance(cause, ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            raise create_status_error(url, status, "check the AWS credentials and the bucket's policy") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, FileNotFoundError):
            raise RemoteNotFoundError(f"{url}: not found") from None
        if isinstance(error, ParamValidationError | PermissionError) or type(error).__name__ == "ProfileNotFound":
            raise RemoteError(f"{url}: the request is invalid ({type(error).__name__}); check the URL") from None
        raise RemoteUnavailableError(f"{url}: the transfer failed ({type(error).__name__})") from None


def _download_object(part: RemotePart, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    url = f"s3://{part.identifier}"
    with _translate_errors(url):
        _get_filesystem().get_file(part.identifier, str(path), chunksize=_CHUNK_BYTES, IfMatch=part.version)
    if (size := path.stat().st_size) != part.size_bytes:
        raise RemoteUnavailableError(f"{url}: received {size} bytes, expected {part.size_bytes}")


def _list_objects(prefix: str) -> dict[str, RemotePart]:
    return _convert_listing(list(_get_filesystem().find(prefix, detail=True).values()))


def _convert_listing(items: Sequence[Mapping[str, Any]]) -> dict[str, RemotePart]:
    return {
        item["name"]: RemotePart(item["name"], item["ETag"], item["size"], int(item["LastModified"].timestamp()))
        for item in items
        if item["type"] == "file" and not item["name"].endswith("/")
    }


def _group_objects(objects: Mapping[str, RemotePart], root: str) -> RemoteListing:
    """Group the objects below `root` into slides, as `slides.discovery` groups files."""
    result_prefixes = {posixpath.dirname(key) for key in objects if posixpath.basename(key) == RESULT_MARKER_NAME}
    mrxs_keys = {key[: -len(".mrxs")]: key for key in objects if _get_suffix(key) == ".mrxs"}
    groups: dict[str, list[RemotePart]] = defaultdict(list)
    series_keys: dict[tuple[str, str], str] = {}
    tables = {}
    for key, part in sorted(objects.items()):
        ancestors = [str(parent) for parent in PurePosixPath(key).parents if len(str(parent)) >= len(root)]
        if owner := next((path for path in reversed(ancestors) if _is_zarr(path, objects)), None):
            groups[owner].append(part)
        elif any(map(is_hidden, _build_name(key, root).split("/"))) or not result_prefixes.isdisjoint(ancestors):
            continue
        elif owner := next((mrxs_keys[path] for path in ancestors if path in mrxs_keys), None):
            groups[owner].append(part)
        elif _get_suffix(key) in MANIFEST_SUFFIXES:
            tables[_build_name(key, root)] = part
        elif _may_be_dicom(key) and (series_uid := _read_series_uid(part)):
            groups[series_keys.setdefault((posixpath.dirname(key), series_uid), key)].append(part)
        elif is_slide_name(Path(key)):
            groups[key].append(part)
    for key in [key for key in groups if _get_suffix(key) in _INDEX_SUFFIXES]:
        for name in _read_index_values(objects[key]):
            if (companion := f"{posixpath.dirname(key)}/{name}") in objects and companion != key and "/" not in name:
                groups.pop(companion, None)
                groups[key].append(objects[companion])
    series_main_keys = set(series_keys.values())
    slides = [
        RemoteSlide(
            f"s3://{key}",
            _build_name(key, root),
            tuple(parts),
            can_grow=key in series_main_keys or key not in objects or _get_suffix(key) in (".mrxs", *_INDEX_SUFFIXES),
        )
        for key, parts in sorted(groups.items())
    ]
    return RemoteListing(slides, tables)


def _build_name(key: str, root: str) -> str:
    """Return `key` relative to `root`. The segments ``, `.` and `..` are valid in keys, and are replaced."""
    segments = key[len(root) :].removeprefix("/").split("/")
    return "/".join({"": "_empty", ".": "_dot", "..": "_up"}.get(segment, segment) for segment in segments)


def _get_suffix(key: str) -> str:
    return get_suffix(Path(key))


def _is_zarr(prefix: str, objects: Mapping[str, RemotePart]) -> bool:
    if _get_suffix(prefix) == ".zarr":
        return f"{prefix}/{RESULT_MARKER_NAME}" not in objects
    return any(f"{prefix}/{name}" in objects for name in ZARR_METADATA_NAMES)


def _may_be_dicom(key: str) -> bool:
    return (suffix := _get_suffix(key)) in (*DICOM_SUFFIXES, "") or suffix[1:].isdigit()


def _read_head(part: RemotePart) -> bytes:
    with suppress(FileNotFoundError):  # It was deleted after the listing.
        return _get_filesystem().cat_file(part.identifier, start=0, end=_HEADER_BYTES) if part.size_bytes else b""
    return b""


@lru_cache(maxsize=1 << 18)
def _read_series_uid(part: RemotePart) -> str | None:
    if (head := _read_head(part))[128:132] != b"DICM":
        return None
    from pydicom.filereader import read_partial

    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # Opening the slide reports any damage.
        header = read_partial(io.BytesIO(head), stop_when=lambda tag, *_: tag > 0x0020000E)
        return str(header.SeriesInstanceUID) if header.SOPClassUID == WHOLE_SLIDE_SOP_CLASS else None
    return None


@lru_cache(maxsize=1 << 16)
def _read_index_values(part: RemotePart) -> list[str]:
    return sorted({line.partition("=")[2].strip() for line in os.fsdecode(_read_head(part)).splitlines()})
