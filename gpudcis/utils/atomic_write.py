"""Atomic file writes."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path to write to. It replaces `path` on success, and is removed on an exception."""
    temporary_path = path.with_name(f".{path.name}.part")
    try:
        yield temporary_path
        copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the owner, group, ACLs and mode of `source`, as far as they exist and can be set."""
    try:
        status = source.stat()
    except OSError:
        return
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(destination, *owner)
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        with suppress(OSError, AttributeError):  # Only Linux has `getxattr`.
            os.setxattr(destination, name, os.getxattr(source, name))
    with suppress(OSError):  # A directory that its owner cannot write can be neither filled nor moved.
        destination.chmod(stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if destination.is_dir() else 0))
