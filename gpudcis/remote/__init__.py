"""Slides on object storage and on DICOMweb servers. Each client library is imported only when its scheme is used."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gpudcis.errors import InputError
from gpudcis.remote.base import RemoteNotFoundError, RemoteSlide, RemoteSource, check_url

if TYPE_CHECKING:
    from gpudcis.remote.dicomweb import DicomwebSource
    from gpudcis.remote.s3 import S3Source


def open_source(url: str) -> RemoteSource:
    """Return the source for an `s3://` or DICOMweb `http(s)://` URL, without contacting it. Raises `InputError`."""
    scheme = check_url(url, ("s3", "http", "https")).scheme
    return open_bucket(url) if scheme == "s3" else open_dicomweb(url)


def open_bucket(url: str) -> "S3Source":
    """Return the source for an `s3://` object or prefix. Raises `InputError`."""
    check_url(url, ("s3",))
    try:
        from gpudcis.remote.s3 import S3Source
    except ImportError as error:
        raise InputError("s3:// URLs need s3fs: install gpudcis with the extra `s3`") from error
    return S3Source(url)


def open_dicomweb(url: str) -> "DicomwebSource":
    """Return the source for a DICOMweb service, study or series. Raises `InputError`."""
    check_url(url, ("http", "https"))
    try:
        from gpudcis.remote.dicomweb import DicomwebSource
    except ImportError as error:
        raise InputError("DICOMweb URLs need dicomweb-client: install gpudcis with the extra `dicomweb`") from error
    return DicomwebSource(url)


def find_slide(url: str) -> RemoteSlide:
    """Return the one slide at `url`. Raises `RemoteError`, or `InputError` if there are several."""
    source = open_source(url)
    slides = source.list_slides().slides
    if not slides:
        raise RemoteNotFoundError(f"{source.display_url}: no slide exists there")
    if len(slides) > 1:
        raise InputError(f"{source.display_url}: holds {len(slides)} slides, expected 1; name one of them")
    return slides[0]


@contextmanager
def fetch_slide(url: str) -> Iterator[Path]:
    """Download the one slide at `url` to a temporary directory, and yield its path.

    Raises `InputError`, or its subclass `RemoteError` if the transfer fails. It does not wait for an outage to end.
    """
    slide = find_slide(url)
    with tempfile.TemporaryDirectory(prefix="gpudcis-") as directory:
        yield open_source(slide.url).download_slide(slide, Path(directory))
