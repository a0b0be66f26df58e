"""The records, errors and interface that remote sources share.

A message names a URL without its query, and an error by its type or status. It never quotes a client library or a
server, whose text can contain credentials.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import SplitResult, urlsplit

from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry

TIMEOUT_S = 60
"""The longest wait for a connection or for the next bytes of a response."""


class RemoteError(InputError):
    """A remote service refused a request, as for invalid credentials."""


class RemoteUnavailableError(RemoteError):
    """A remote service cannot be reached or reports a temporary fault."""


class RemoteNotFoundError(RemoteError):
    """A bucket, object or series does not exist."""


@dataclass(frozen=True, slots=True)
class RemotePart:
    """One object or DICOM instance."""

    identifier: str
    """The object's bucket and key, or the SOP Instance UID."""
    version: str = ""
    """The object's ETag. A DICOM instance never changes."""
    size_bytes: int = 0
    """0 if it is unknown."""
    modified_time: float = 0.0
    """Seconds since the epoch; 0 if it is unknown."""


@dataclass(frozen=True, slots=True)
class RemoteSlide:
    """A slide as it was listed."""

    url: str
    name: str
    """A relative path that is safe to use below a local directory."""
    parts: tuple[RemotePart, ...] = ()
    can_grow: bool = False
    """Whether the format consists of several parts, so that more may arrive."""


@dataclass(frozen=True)
class RemoteListing:
    """The slides at a URL, and the tables that may be their manifests, by relative name."""

    slides: list[RemoteSlide]
    tables: dict[str, RemotePart]


class RemoteSource(Protocol):
    """The slides at one URL. Each method raises `RemoteError`, or `OSError` for a fault of the local disk."""

    display_url: str

    def list_slides(self) -> RemoteListing:
        """List the slides at the URL."""

    def download_slide(self, slide: RemoteSlide, directory: Path) -> Path:
        """Download exactly the listed version of `slide` into `directory`, and return the path to open."""

    def read_manifest(self, table: RemotePart) -> list[ManifestEntry]:
        """Read one of the listed tables. Relative rows get their `url`. Raises `InputError` if it is invalid."""


def check_url(url: str, schemes: Sequence[str]) -> SplitResult:
    """Split `url`. Raises `InputError`, without quoting it, unless it has one of `schemes` and no credentials."""
    scheme = url.partition("://")[0].lower() if "://" in url else ""
    if scheme not in schemes:
        expected = " or ".join(f"{name}://" for name in schemes)
        raise InputError(f"unsupported URL scheme {scheme[:20]!r}; expected a URL that starts with {expected}")
    try:
        parts = urlsplit(url)
        has_credentials = "@" in parts.netloc or parts.netloc.endswith(":")  # A password can start with `/`.
        is_valid = bool(parts.hostname) and not has_credentials and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"a {scheme}:// URL has an invalid host or port, or contains credentials; "
            "give credentials in environment variables (see docs/integration.md)"
        )
    return parts


def create_status_error(subject: str, status: int, remedy: str) -> RemoteError:
    """Return the error for the HTTP `status` of a request about `subject`. `remedy` names the credentials."""
    if status in (404, 410):
        return RemoteNotFoundError(f"{subject}: not found (HTTP {status})")
    if status >= 500 or status in (408, 429):
        return RemoteUnavailableError(f"{subject}: the server is unavailable (HTTP {status})")
    if status in (401, 403):
        return RemoteError(f"{subject}: access denied (HTTP {status}); {remedy}")
    return RemoteError(f"{subject}: the server refused the request (HTTP {status})")
