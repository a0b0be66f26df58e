"""The heartbeat file, through which a running instance reports to `gpudcis status` and the health check."""

import json
import os
import socket
import time
from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, Field

from gpudcis.batch.state.store import ResultStore
from gpudcis.utils.atomic_write import write_atomically

FORMAT_VERSION = 1
FILE_NAME = "activity.json"
HEARTBEAT_TIMEOUT_S = 90


class Heartbeat(BaseModel):
    """The current state of a `run` or `watch` instance."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    command: str
    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    updated: float = Field(default_factory=time.time)
    """Seconds since the epoch."""
    device: str | None = None
    queued: int = 0
    running: dict[str, tuple[str, float]] = Field(default_factory=dict)
    """The stage and the completed fraction of each slide in progress."""
    arriving: dict[str, str] = Field(default_factory=dict)
    """The reason why each slide in the inbox is not yet enqueued."""
    finished: int = 0
    undelivered: int = 0
    """Outstanding deliveries to a bucket, a PACS or the webhook."""
    completed_fraction: float = Field(default=0.0, alias="share_done")
    """Of the bytes enqueued since the queue was last empty."""
    problem: str | None = None
    """Why the instance is unhealthy."""
    is_stalled: bool = False
    """Whether `problem` is a lack of progress that a restart can fix, as opposed to a pause for an external cause."""


type HeartbeatListener = Callable[[Heartbeat], None]


def write_heartbeat(store: ResultStore, heartbeat: Heartbeat) -> None:
    """Replace the heartbeat file of `store`."""
    with write_atomically(store.state_directory / FILE_NAME) as temporary_path:
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSION, **heartbeat.model_dump()}))


def read_heartbeat(store: ResultStore) -> Heartbeat | None:
    """Return the state of the instance that holds the lock of `store`, or None if there is none."""
    if not store.is_locked():
        return None
    try:
        heartbeat = Heartbeat.model_validate(json.loads((store.state_directory / FILE_NAME).read_bytes()))
    except (OSError, ValueError):
        return Heartbeat(command="unknown", host="unknown", pid=0, problem="no heartbeat has been written yet")
    if store.get_free_mb() < 1:  # The instance cannot write this problem to a full disk.
        heartbeat.problem = f"the disk of {store.output_directory} is full; free some space to continue"
    elif (elapsed_s := time.time() - heartbeat.updated) > HEARTBEAT_TIMEOUT_S:
        heartbeat.is_stalled = True
        heartbeat.problem = f"heartbeat timeout: last update {elapsed_s:.0f} s ago (limit {HEARTBEAT_TIMEOUT_S} s)"
    return heartbeat
