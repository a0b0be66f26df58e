"""A PACS, through DICOMweb: search (QIDO-RS), retrieve (WADO-RS) and store (STOW-RS)."""

import errno
import hashlib
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import pydicom
import requests
from cachetools import TTLCache
from dicomweb_client import DICOMwebClient
from pydicom.datadict import tag_for_keyword
from requests.auth import HTTPBasicAuth

from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry
from gpudcis.remote.base import (
    TIMEOUT_S,
    RemoteError,
    RemoteListing,
    RemotePart,
    RemoteSlide,
    RemoteUnavailableError,
    create_status_error,
)
from gpudcis.slides.discovery import WHOLE_SLIDE_SOP_CLASS, is_slide_name

_PAGE_SIZE = 200
_CHUNK_BYTES = 1 << 20
_RESOURCE_PATH = re.compile(r"(.*?)(?:/studies(?:/([0-9.]+)(?:/series(?:/([0-9.]+))?)?)?)?/*")
_UID = re.compile(r"[0-9]+(?:\.[0-9]+)*")
_RETRIEVE_HEADERS = {
    "Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*',
    "Accept-Encoding": "identity",
}

logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL)  # It logs URLs and the server's text.

type JsonDataset = dict[str, dict[str, Any]]


class DicomwebSource:
    """A `RemoteSource` for `BASE[/studies/UID[/series/UID]][?Keyword=value]`. Raises `InputError` for another query."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        match = _RESOURCE_PATH.fullmatch(parts.path)
        assert match
        self.display_url = f"{parts.scheme}://{parts.netloc}{parts.path}"
        self._base_url, self._study_uid = f"{parts.scheme}://{parts.netloc}{match[1]}", match[2]
        self._filters = dict(parse_qsl(parts.query))
        if not all(map(tag_for_keyword, self._filters)) or is_slide_name(Path(match[1])):
            raise InputError(
                f"{self.display_url}: an HTTP URL must be a DICOMweb service, study or series, and its query can only "
                "have DICOM keywords such as AccessionNumber"
            )
        self._filters |= {"Modality": "SM"} | ({"SeriesInstanceUID": match[3]} if match[3] else {})
        self._session = _create_session()
        self._client = DICOMwebClient(self._base_url, self._session, timeout=TIMEOUT_S, permissive_uid=True)
        self._client.set_http_retry_params(retry=False)
        self._slides: TTLCache[tuple[str, str], RemoteSlide | None] = TTLCache(maxsize=1 << 18, ttl=3600)

    def list_slides(self) -> RemoteListing:
        search = partial(
            self._client.search_for_series,
            self._study_uid,
            fields=["StudyInstanceUID", "NumberOfSeriesRelatedInstances"],
            search_filters=self._filters,
        )
        slides = []
        with self._translate_errors():
            for series_uid, series in _search_all_pages(search, "SeriesInstanceUID").items():
                # The instances of a series are searched again when their number changes, and otherwise hourly.
                key = series_uid, _get_text(series, "NumberOfSeriesRelatedInstances")
                if not key[1] or key not in self._slides:
                    study_uid = self._study_uid or _get_text(series, "StudyInstanceUID")
                    self._slides[key] = self._describe_series(study_uid, series_uid)
                slides.append(self._slides[key])
        return RemoteListing([slide for slide in slides if slide], {})

    def download_slide(self, slide: RemoteSlide, directory: Path) -> Path:
        # dicomweb-client holds three copies of an instance in memory, and the largest takes gigabytes.
        for part in slide.parts:
            url, headers = f"{slide.url}/instances/{part.identifier}", _RETRIEVE_HEADERS
            with (
                self._translate_errors(),
                self._session.get(url, headers=headers, stream=True, timeout=TIMEOUT_S) as response,
            ):
                response.raise_for_status()
                _save_single_part(response, directory / f"{part.identifier}.dcm")
        return directory / f"{slide.parts[0].identifier}.dcm"

    def read_manifest(self, table: RemotePart) -> list[ManifestEntry]:
        raise InputError(f"{self.display_url}: a DICOMweb server has no manifests")

    def store_instance(self, path: Path) -> None:
        """Store the DICOM file at `path`. Raises `RemoteError`."""
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values.
            dataset = pydicom.dcmread(path)
            with self._translate_errors():
                response = self._client.store_instances([dataset])
        if response.get("FailedSOPSequence"):
            reason = response.FailedSOPSequence[0].get("FailureReason") or 0
            raise RemoteError(f"{self.display_url}: the server did not store the annotations (reason 0x{reason:04X})")

    def _describe_series(self, study_uid: str, series_uid: str) -> RemoteSlide | None:
        fields = ["SOPClassUID", "AccessionNumber", "ContainerIdentifier"]
        search = partial(self._client.search_for_instances, study_uid, series_uid, fields=fields)
        instances = _search_all_pages(search, "SOPInstanceUID")
        uids = sorted(uid for uid, item in instances.items() if _get_text(item, "SOPClassUID") == WHOLE_SLIDE_SOP_CLASS)
        if not uids or not _UID.fullmatch(study_uid):
            return None
        header = instances[uids[0]]
        if not _get_text(header, "ContainerIdentifier"):  # A server need not return this attribute from a search.
            header = self._client.retrieve_instance_metadata(study_uid, series_uid, uids[0])
        case = _make_file_name(_get_text(header, "AccessionNumber")) or study_uid
        container = _make_file_name(_get_text(header, "ContainerIdentifier")) or "slide"
        # A container that is scanned twice gives two series, and a name must not depend on which was found first.
        name = f"{case}/{container}_{hashlib.sha256(series_uid.encode()).hexdigest()[:8]}"
        url = f"{self._base_url}/studies/{study_uid}/series/{series_uid}"
        return RemoteSlide(url, name, tuple(map(RemotePart, uids)), can_grow=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except requests.HTTPError as error:
            remedy = "set GPUDCIS_DICOMWEB_TOKEN, or GPUDCIS_DICOMWEB_USERNAME and GPUDCIS_DICOMWEB_PASSWORD"
            status = 500 if error.response is None else error.response.status_code
            raise create_status_error(self.display_url, status, remedy) from None
        except requests.exceptions.SSLError:
            raise RemoteError(f"{self.display_url}: TLS failed; for a private CA, set REQUESTS_CA_BUNDLE") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RemoteError(f"{self.display_url}: the response is not DICOMweb ({type(error).__name__})") from None
        except (OSError, EOFError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RemoteUnavailableError(f"{self.display_url}: the transfer failed ({type(error).__name__})") from None


class _WildcardSession(requests.Session):
    """Sends the wildcard `*` unescaped, which is valid in a query: Orthanc 1.10 matches nothing for `%2A`."""

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        prepared = super().prepare_request(request)
        prepared.url = prepared.url and prepared.url.replace("%2A", "*")
        return prepared


def _create_session() -> requests.Session:
    session = _WildcardSession()
    if token := os.environ.get("GPUDCIS_DICOMWEB_TOKEN"):
        session.headers["Authorization"] = f"Bearer {token.strip()}"
    elif username := os.environ.get("GPUDCIS_DICOMWEB_USERNAME"):
        session.auth = HTTPBasicAuth(username.encode(), os.environ.get("GPUDCIS_DICOMWEB_PASSWORD", "").encode())
    return session


def _search_all_pages(search: Callable[..., list[JsonDataset]], uid_keyword: str) -> dict[str, JsonDataset]:
    """Return all matches by UID. A server can return short pages, so only a page with nothing new is the last."""
    matches: dict[str, JsonDataset] = {}
    offset = 0
    while True:
        page, previous_count = search(limit=_PAGE_SIZE, offset=offset), len(matches)
        matches |= {_get_text(item, uid_keyword): item for item in page}
        if len(matches) == previous_count:
            return {uid: item for uid, item in matches.items() if _UID.fullmatch(uid)}
        offset += len(page)


def _get_text(dataset: JsonDataset, keyword: str) -> str:
    values = dataset.get(f"{tag_for_keyword(keyword):08X}", {}).get("Value") or [None]
    return "" if values[0] is None else str(values[0]).strip()


def _make_file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("._")[:48]


def _save_single_part(response: requests.Response, path: Path) -> None:
    """Stream the only part of a multipart response to `path`. Raises `EOFError` if its closing delimiter is missing."""
    content_type = Message()
    content_type["Content-Type"] = response.headers["Content-Type"]
    chunks, boundary = response.iter_content(_CHUNK_BYTES), content_type.get_boundary()
    with path.open("w+b") as file:
        if not boundary:
            if content_type.get_content_type() != "application/dicom":
                raise ValueError("unexpected content type")
            file.writelines(chunks)
            return
        delimiter, head = f"\r\n--{boundary}".encode(), b"\r\n"
        while (start := head.find(delimiter)) < 0 or (end := head.find(b"\r\n\r\n", start)) < 0:
            if len(head) > 4 * _CHUNK_BYTES or not (chunk := next(chunks, b"")):
                raise EOFError
            head += chunk
        file.write(head[end + 4 :])
        file.writelines(chunks)
        tail_offset = file.seek(max(0, file.tell() - 4096))
        if (index := file.read().rfind(delimiter + b"--")) < 0:
            raise EOFError
        file.truncate(tail_offset + index)
