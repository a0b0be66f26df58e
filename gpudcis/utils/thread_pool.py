"""An ordered parallel map over threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""An ordered map, such as the built-in `map` or `ThreadPool.map`."""


class ThreadPool:
    """Maps a function over `thread_count` threads; each call runs inside `task_context()`, such as a CUDA stream."""

    def __init__(self, thread_count: int = 1, task_context: Callable[[], AbstractContextManager] = nullcontext) -> None:
        self.thread_count, self._task_context = thread_count, task_context

    def map[Item, Output](self, function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        """Yield the outputs in the order of `items`. At most three per thread are pending, which bounds memory."""
        if self.thread_count == 1:
            yield from map(function, items)
            return

        def run_task(item: Item) -> Output:
            with self._task_context():
                return function(item)

        pending: deque[Future[Output]] = deque()
        with ThreadPoolExecutor(self.thread_count) as executor:
            for item in items:
                pending.append(executor.submit(run_task, item))
                if len(pending) > 3 * self.thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
