"""The numbers of worker processes and threads that fit the resource limits."""

import math
from collections.abc import Sequence

from gpudcis.config.batch import BatchSettings
from gpudcis.utils.resources import GIB, ResourceLimits

_CPU_WORKER_BYTES = 4 * GIB
_GPU_WORKER_BYTES = 8 * GIB
"""Required in GPU memory, and again in host memory."""


def plan_workers(limits: ResourceLimits, settings: BatchSettings, gpu_memory_bytes: Sequence[int]) -> list[int | None]:
    """Return each worker's GPU index, or None for a CPU worker. Every GPU gets one worker before any gets two."""
    if not gpu_memory_bytes:
        useful_count = min(limits.cpu_count, max(2, limits.cpu_count // 4))
        return [None] * (settings.workers or max(1, min(useful_count, limits.memory_bytes // _CPU_WORKER_BYTES)))
    # A second worker keeps the GPU busy while the first runs its CPU stages or writes files.
    max_per_gpu = min(limits.memory_bytes // _GPU_WORKER_BYTES, limits.cpu_count) // len(gpu_memory_bytes)
    counts = [settings.workers or max(1, min(2, max_per_gpu, size // _GPU_WORKER_BYTES)) for size in gpu_memory_bytes]
    return [gpu_index for rank in range(max(counts)) for gpu_index, count in enumerate(counts) if rank < count]


def plan_thread_count(limits: ResourceLimits, settings: BatchSettings, concurrent_slide_count: int) -> int:
    """Return the threads per slide: twice an even split, so that CPUs stay busy during other slides' serial stages."""
    return min(limits.cpu_count, settings.threads or math.ceil(2 * limits.cpu_count / concurrent_slide_count))
