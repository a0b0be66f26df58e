"""Where outcomes are delivered: a bucket, the PACS that a slide came from, and a webhook."""

import base64
import hmac
import http.client
import json
import mimetypes
import os
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gpudcis import __version__
from gpudcis.batch.fingerprints import compute_key
from gpudcis.batch.state import metadata as metadata_file
from gpudcis.batch.state.journal import JournalEntry
from gpudcis.batch.state.lineage import build_superseded_name
from gpudcis.batch.state.metadata import ResultMetadata, read_metadata
from gpudcis.batch.state.store import RECORD_NAME
from gpudcis.config.remote import RemoteSettings
from gpudcis.errors import InputError
from gpudcis.remote import open_bucket, open_dicomweb
from gpudcis.remote.base import TIMEOUT_S, RemoteUnavailableError, check_url, create_status_error

WEBHOOK_ID = "webhook"
_SECRET_VARIABLE = "GPUDCIS_WEBHOOK_SECRET"
_ANNOTATIONS_NAME = "regions.dcm"


class Destination(Protocol):
    """Receives each outcome at least once, so delivery must be idempotent."""

    identifier: str
    """Stored in the journal when an outcome has been delivered."""

    def deliver_outcome(self, entry: JournalEntry, directory: Path) -> None:
        """Deliver `entry`, whose result directory is `directory`. Raises `RemoteError` or `OSError`."""


def create_destinations(settings: RemoteSettings) -> list[Destination]:
    """Return the configured destinations, without contacting them. Raises `InputError` for an invalid setting."""
    destinations: list[Destination] = []
    if settings.publish_url:
        destinations.append(BucketPublisher(settings.publish_url))
    if settings.store_annotations:
        destinations.append(AnnotationStorer())
    if settings.webhook_url:
        destinations.append(Webhook(settings.webhook_url, settings.publish_url))
    return destinations


class BucketPublisher:
    """Copies the generated files of each result below the `s3://` prefix `url`, with `result.json` last."""

    def __init__(self, url: str) -> None:
        self._bucket = open_bucket(url)
        self.identifier = f"bucket-{compute_key(self._bucket.display_url)[:8]}"

    def deliver_outcome(self, entry: JournalEntry, directory: Path) -> None:
        if not (metadata := _read_current_metadata(entry, directory)):
            return
        name = os.fsencode(entry.name).decode(errors="backslashreplace")  # A key must be valid UTF-8.
        self._withdraw_published_result(name, metadata)
        # The metadata file goes first: it tells a watcher of the bucket that these images are not slides.
        for file_name in (metadata_file.FILE_NAME, *_order_record_last(metadata)):
            if file_name == RECORD_NAME and not _read_current_metadata(entry, directory):
                raise RemoteUnavailableError(f"{directory}: the result changed while it was published")
            if (directory / file_name).is_file():
                content_type = mimetypes.guess_type(file_name)[0] or "application/octet-stream"
                self._bucket.upload_file(directory / file_name, f"{name}/{file_name}", content_type)

    def _withdraw_published_result(self, name: str, metadata: ResultMetadata) -> None:
        """Remove the earlier result of `name`. If it is of another slide, keep a copy under its superseded name."""
        published = None
        with suppress(ValueError):
            content = self._bucket.read_object(f"{name}/{metadata_file.FILE_NAME}")
            published = ResultMetadata.model_validate(json.loads(content or b""))
        if not published:
            return
        is_other_slide = published.slide_digest != metadata.slide_digest and not published.failed
        if is_other_slide and self._bucket.read_object(f"{name}/{RECORD_NAME}") is not None:
            superseded_name = build_superseded_name(name, published.slide_digest or published.get_id())
            for file_name in (metadata_file.FILE_NAME, *_order_record_last(published)):
                self._bucket.copy_object(f"{name}/{file_name}", f"{superseded_name}/{file_name}")
        for file_name in (RECORD_NAME, *(published.file_sizes.keys() - metadata.file_sizes.keys())):
            self._bucket.delete_object(f"{name}/{Path(file_name).name}")


class AnnotationStorer:
    """Stores the DICOM annotations of each slide that came from a DICOMweb server on that server."""

    identifier = "dicomweb"

    def deliver_outcome(self, entry: JournalEntry, directory: Path) -> None:
        metadata = _read_current_metadata(entry, directory)
        if (
            metadata
            and metadata.source.startswith(("http://", "https://"))
            and (directory / _ANNOTATIONS_NAME).is_file()
        ):
            open_dicomweb(metadata.source).store_instance(directory / _ANNOTATIONS_NAME)


class Webhook:
    """Posts each outcome to `url` as JSON, signed as in the Standard Webhooks specification."""

    identifier = WEBHOOK_ID

    def __init__(self, url: str, publish_url: str | None) -> None:
        self._url, self._publish_url = url, publish_url
        self._subject = f"the webhook on {check_url(url, ('http', 'https')).netloc}"  # Its path can be a credential.
        secret = os.environ.get(_SECRET_VARIABLE, "").strip()
        try:
            self._key = base64.b64decode(secret[6:] + "==") if secret.startswith("whsec_") else os.fsencode(secret)
        except ValueError:
            raise InputError(f"{_SECRET_VARIABLE} starts with whsec_, but the rest is not Base64") from None
        if not self._key:
            raise InputError(f"remote.webhook_url is set, but the variable {_SECRET_VARIABLE} is not; set a secret")
        self._opener = urllib.request.build_opener(_NoRedirects)

    def deliver_outcome(self, entry: JournalEntry, directory: Path) -> None:
        assert entry.row and entry.event_id
        is_published = self._publish_url and entry.event_id == entry.result_id
        payload = {
            "format": 1,
            "id": entry.event_id,
            "type": "slide.failed" if entry.failed else "slide.finished",
            "data": entry.row.model_dump(),
            "result_url": f"{(self._publish_url or '').rstrip('/')}/{entry.name}/{RECORD_NAME}"
            if is_published
            else None,
        }
        body, timestamp = json.dumps(payload).encode(), str(int(time.time()))
        signature = hmac.digest(self._key, f"{entry.event_id}.{timestamp}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"gpudcis/{__version__}",
            "Idempotency-Key": entry.event_id,
            "Webhook-Id": entry.event_id,
            "Webhook-Timestamp": timestamp,
            "Webhook-Signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            self._opener.open(urllib.request.Request(self._url, body, headers), timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise create_status_error(self._subject, error.code, f"check {_SECRET_VARIABLE}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise RemoteUnavailableError(f"{self._subject}: the request failed ({cause})") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would become a GET without the body, and count as delivered."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def _read_current_metadata(entry: JournalEntry, directory: Path) -> ResultMetadata | None:
    """Return the metadata of `directory` if it holds the outcome `entry`, which a failure need not have written."""
    metadata = read_metadata(directory) if entry.event_id == entry.result_id else None
    return metadata if metadata and metadata.get_id() == entry.result_id else None


def _order_record_last(metadata: ResultMetadata) -> list[str]:
    return sorted((Path(name).name for name in metadata.file_sizes), key=lambda name: name == RECORD_NAME)
