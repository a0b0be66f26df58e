"""Short digests that detect changes. They are stored in output directories, so their formulas are fixed."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def compute_key(*values: Any) -> str:
    """Return a digest of JSON-serialisable `values`, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def compute_fingerprint(files: Iterable[Path]) -> str:
    """Return a digest of the names, sizes and timestamps of `files`, which need not exist."""
    return compute_key([(path.name, *read_file_state(path)) for path in files])


def read_file_state(path: Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime (ns) of `path`. The ctime reveals a copy that preserved the other two."""
    try:
        status = path.stat()
    except OSError:
        return -1, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
