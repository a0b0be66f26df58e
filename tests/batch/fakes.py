"""A fake detector, for which a slide is a JSON file that scripts its own analysis, and an in-process worker pool.

Script keys: `score`; `error`, which fails the slide; `fault`, a key of FAULTS that is triggered on the first
`fault_count` calls; `wait_for`, a file whose creation lets the analysis finish.
Each call is appended to the file that the variable FAKE_DETECTOR_CALLS names.
"""

import ctypes
import errno
import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

from gpudcis.batch.jobs import JobProgress
from gpudcis.batch.workers.factory import DetectorFactory, ModelInfo
from gpudcis.errors import InputError

_is_context_corrupt = False


def raise_error(error):
    raise error


def _corrupt_context():
    global _is_context_corrupt
    _is_context_corrupt = True


FAULTS = {
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: ctypes.PyDLL(None).sleep(600),  # Holds the GIL, as a hung decoder can.
    "memory": lambda: raise_error(MemoryError()),
    "corrupt_context": _corrupt_context,
    "disk_full": lambda: raise_error(OSError(errno.ENOSPC, "No space left on device")),
}


def read_calls(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def read_script(path):
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {"error": "cannot be read"}


def _get_gpu_count():
    return int(os.environ.get("FAKE_GPU_COUNT", 0))


class FakeDetectorFactory(DetectorFactory):
    def inspect_model(self, model):
        return ModelInfo(model.name if model else "bundled", 0.5)

    def create_detector(self, *, device, threshold, model, **_):
        if device == "cuda" and not _get_gpu_count():
            raise InputError("no usable GPU")
        device = "cuda" if device != "cpu" and _get_gpu_count() else "cpu"
        return FakeDetector(device, threshold, self.inspect_model(model).digest)

    def get_gpu_memory_bytes(self):
        return (80 * 2**30,) * _get_gpu_count()


class FakeDetector:
    def __init__(self, device, threshold, model_digest):
        self.device, self.threshold, self.model_digest = SimpleNamespace(name=device), threshold, model_digest

    def analyse(self, path, progress=None, **options):
        from shapely import box

        from gpudcis.result import Region, Result
        from gpudcis.slides.info import SlideInfo

        calls_path = Path(os.environ["FAKE_DETECTOR_CALLS"])
        earlier_call_count = sum(call["slide"] == path.name for call in read_calls(calls_path))
        call = {"slide": path.name, "pid": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), **options}
        with calls_path.open("a") as file:
            file.write(json.dumps(call, default=str) + "\n")
        script = read_script(path)
        progress("tissue", 0.5)
        if "fault" in script and earlier_call_count < script.get("fault_count", 1000):
            FAULTS[script["fault"]]()
        if _is_context_corrupt:
            raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
        while "wait_for" in script and not Path(script["wait_for"]).exists():
            time.sleep(0.02)
        if "error" in script:
            return Result(path, "failed", f"{path}: {script['error']}")
        return Result(
            path,
            "ok",
            slide=SlideInfo(1000, 1000, (0.5, 0.5), "vendor", "svs"),
            regions=[Region(box(100, 100, 300, 300), script.get("score", 0.7), 0.1, 0.01)],
            threshold=self.threshold,
            invasive_threshold=0.9,
            roi=box(0, 0, 500, 500) if "roi" in options else None,
            tissue_mm2=0.2,
            epithelium_mm2=0.01,
            timings_s={"total": 0.1},
            provenance={"model_digest": self.model_digest},
        )


class InlinePool:
    """A `WorkerPool` that runs each job in the calling process."""

    device = "cpu"

    def __init__(self, config, first_child=None):
        from gpudcis.batch.workers.executor import JobExecutor

        self.executor, self.jobs = JobExecutor(config, "cpu", 1), []

    def start_workers(self, queued_count):
        pass

    def has_capacity(self, exclusive):
        return not self.jobs

    def submit_job(self, job):
        self.jobs.append(job)

    def collect_outcomes(self, timeout_s):
        jobs, self.jobs = self.jobs, []
        time.sleep(0 if jobs else timeout_s / 10)
        return [(job, self.executor.run_job(job, 1, lambda *_: None)) for job in jobs]

    def get_running_jobs(self):
        return [(job, JobProgress("tissue", 0)) for job in self.jobs]

    def close(self):
        pass
