"""Telling URLs from file paths."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(source: object) -> bool:
    """Return whether `source` is a string that starts with a URL scheme, such as `s3://`."""
    return isinstance(source, str) and bool(_SCHEME.match(source))
