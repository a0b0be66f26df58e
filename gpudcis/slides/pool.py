"""A pool of handles that are not thread-safe."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class HandlePool[Handle]:
    """Lends each handle to one thread at a time, and calls `create_handle` when none is idle."""

    def __init__(self, create_handle: Callable[[], Handle]) -> None:
        self._create_handle = create_handle
        self._idle: deque[Handle] = deque()

    @contextmanager
    def borrow(self) -> Iterator[Handle]:
        """Yield a handle. If the block raises, the handle is discarded, because an error can invalidate it."""
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = self._create_handle()
        yield handle
        self._idle.append(handle)

    def clear(self) -> None:
        """Discard the idle handles."""
        self._idle.clear()
