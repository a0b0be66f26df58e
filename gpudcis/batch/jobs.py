"""The messages between the scheduler and its workers."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from gpudcis.remote.base import RemoteSlide
    from gpudcis.result import Result

type OutcomeKind = Literal["analysed", "reused", "input_changed", "disk_full", "crashed", "unusable"]
"""`analysed` and `reused` produce a staged result. `unusable` means that the device or the model cannot be used."""


class Specimen(NamedTuple):
    """The identifiers that a manifest or a DICOM header gives for a slide. They are never logged."""

    patient: str | None = None
    case: str | None = None
    block: str | None = None


@dataclass(frozen=True, slots=True)
class SlideInput:
    """A slide to analyse, in the state in which it was discovered."""

    name: str
    """The path of its result directory, relative to the output directory."""
    files: tuple[Path, ...]
    """The slide's main file, then its companion files. Empty for a remote slide that is not yet downloaded."""
    fingerprint: str
    mpp: float | None = None
    """The pixel size (µm) from a manifest, which overrides the file's."""
    specimen: Specimen = Specimen()  # noqa: RUF009 - immutable
    inherits_mpp: bool = True
    """Whether `mpp` is taken from the slide's earlier result, because no manifest lists the slide now."""
    remote: "RemoteSlide | None" = None
    error: str | None = None
    """Why the slide is unavailable at present. It is listed as failed, and tried again by the next run."""
    has_inbox_row: bool = False
    """Whether `mpp` and `specimen` are from a manifest in a watched inbox, whose row can be stale."""

    @property
    def source(self) -> str:
        """The slide's URL, or the path of its main file."""
        return self.remote.url if self.remote else str(self.path)

    @property
    def path(self) -> Path:
        """The slide's main file."""
        return self.files[0]

    def get_size(self) -> int:
        """Return the total size in bytes of the files that exist, or the listed size of a remote slide."""
        if self.remote and not self.files:
            return sum(part.size_bytes for part in self.remote.parts)
        return sum(path.stat().st_size for path in self.files if os.path.isfile(path))  # noqa: PTH113 - never raises


@dataclass(frozen=True)
class Job:
    """One attempt at one slide."""

    slide: SlideInput
    output_directory: Path
    staging_directory: Path
    """The directory that the worker creates and writes. Only the scheduler publishes it."""
    exclusive: bool = False
    """Whether no other job may run on the machine at the same time, as on the last attempt."""
    final_error: str | None = None
    """Set when no attempts remain: the worker only writes a failed result with this error."""
    returns_result: bool = False
    """Whether the worker sends back the `Result` and writes no files."""


@dataclass(frozen=True)
class Outcome:
    """How a job, or the start of a worker, ended."""

    kind: OutcomeKind
    error: str = ""
    staging_directory: Path | None = None
    device: str | None = None
    previous_name: str | None = None
    """The result directory that already belongs to this slide; see `find_previous_result`."""
    result: "Result | None" = None


@dataclass(frozen=True)
class WorkerReady:
    """A worker's first message, sent when its model is loaded."""

    device: str
    gpu_memory_bytes: tuple[int, ...]
    """The total memory of each GPU that is visible to the worker."""


@dataclass(frozen=True)
class JobProgress:
    """The current stage of a job, and the completed fraction of the whole job."""

    stage: str
    fraction: float
