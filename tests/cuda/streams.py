"""The streams of the emulated GPU, and counters of its operations."""

import itertools
import sys
import threading
from collections import Counter

_thread_state = threading.local()
_clock = itertools.count(1)
_counts_lock = threading.Lock()
operation_counts = Counter()
"""Keyed by (calling module, operation)."""
_WRAPPER_MODULES = ("gpudcis.kernels.", "gpudcis.models.trees")


def record_operation(operation, amount=1):
    frame, caller = sys._getframe(), ""
    while frame and (not caller.startswith("gpudcis.") or caller.startswith(_WRAPPER_MODULES)):
        frame, caller = frame.f_back, frame.f_globals["__name__"]
    with _counts_lock:
        operation_counts[caller.removeprefix("gpudcis."), operation] += amount


class Stream:
    """Operations run immediately, but count as pending until the stream is synchronised."""

    ptr = 0

    def __init__(self, *, non_blocking=False):
        self.non_blocking, self.synchronised_at = non_blocking, 0

    def __enter__(self):
        self._outer, _thread_state.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _thread_state.stream = self._outer

    def synchronize(self):
        record_operation("synchronisations")
        self.synchronised_at = next(_clock)


DEFAULT_STREAM = Stream()


def get_current_stream():
    return getattr(_thread_state, "stream", DEFAULT_STREAM)


class MemoryState:
    """The stream and logical time of the last write to an allocation, shared by all of its views."""

    def __init__(self):
        self.stream, self.written_at = get_current_stream(), next(_clock)

    def check_access(self, write=False):
        streams = {self.stream, get_current_stream()}
        is_ordered = len(streams) == 1 or (
            DEFAULT_STREAM in streams and not any(stream.non_blocking for stream in streams)
        )
        if not is_ordered and self.stream.synchronised_at < self.written_at:
            raise RuntimeError("data race: another stream may still be writing this array")
        if write:
            self.__init__()
