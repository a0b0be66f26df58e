"""The entry point of a worker process: it loads the model once, then runs jobs until its connection closes."""

import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from gpudcis.batch.jobs import JobProgress, Outcome, WorkerReady
from gpudcis.batch.state.store import is_disk_full
from gpudcis.errors import GpudcisError, InputError

_PR_SET_PDEATHSIG = 1


def serve_jobs(connection: Connection) -> None:
    """Receive the configuration and then jobs on `connection`, and send back progress and outcomes."""
    send_lock = threading.Lock()

    def send_progress(stage: str, fraction: float) -> None:
        with send_lock:
            connection.send(JobProgress(stage, float(fraction)))

    executor = None
    gc.disable()  # Importing creates many long-lived objects, which the collector would scan repeatedly.
    try:
        from gpudcis.batch.workers.executor import JobExecutor

        config, device, thread_count = connection.recv()  # The parent prepares it during the imports above.
        executor = JobExecutor(config, device, thread_count)
        gc.freeze()
        gc.enable()
        gpu_memory_bytes = config.detector_factory.get_gpu_memory_bytes() if executor.device == "cuda" else ()
        connection.send(WorkerReady(executor.device, gpu_memory_bytes))
        while True:
            job, thread_count = connection.recv()
            connection.send(executor.run_job(job, thread_count, send_progress))
    except Exception as error:
        # Any unexpected exception ends the process, because its heap or its CUDA context may be corrupt.
        is_unusable = isinstance(error, InputError) and executor is None
        with send_lock:
            connection.send(Outcome("unusable", str(error)) if is_unusable else _convert_error(error))


def _convert_error(error: Exception) -> Outcome:
    if is_disk_full(error):
        return Outcome("disk_full")
    if isinstance(error, GpudcisError):
        return Outcome("crashed", str(error))
    message = " ".join(str(error).split())[:300]
    if isinstance(error, MemoryError):
        return Outcome("crashed", f"out of memory ({message})" if message else "out of memory")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome("crashed", f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}")


def main() -> None:
    """Serve jobs on the file descriptor that is the first argument."""
    if sys.platform == "linux":  # Even a hung worker must not outlive a killed parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        serve_jobs(Connection(int(sys.argv[1])))
    except (EOFError, OSError):
        os._exit(1)


if __name__ == "__main__":
    main()
