"""An ordered parallel map over processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from joblib import Parallel, delayed, parallel_config
from threadpoolctl import threadpool_limits


class ProcessPool(NamedTuple):
    """`report_progress` receives the number of completed tasks and the total."""

    process_count: int | None = 1  # None for one for each core
    report_progress: Callable[[int, int], None] = lambda completed_count, total: None

    def map[Output](self, function: Callable[..., Output], tasks: Sequence[Iterable[Any]]) -> Iterator[Output]:
        """Yield `function(*task)` for each of `tasks`, in order."""
        # One BLAS thread: the matrices are small, and the summation order must not depend on the core count.
        with threadpool_limits(1), parallel_config("loky", inner_max_num_threads=1):
            results = Parallel(self.process_count or -1, return_as="generator")(
                delayed(function)(*task) for task in tasks
            )
            for completed_count, result in enumerate(results, 1):
                yield result
                self.report_progress(completed_count, len(tasks))
