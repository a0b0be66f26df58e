"""Times the analysis of one slide in a warm process, and prints the figures as JSON.

It is run as a script and uses only the public API, so that PYTHONPATH can select any checkout of gpudcis.
Arguments: the slide, its pixel size or 0, the warm-up slide, the device, and a directory for temporary files.
"""

import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import gpudcis
from gpudcis.config.output import OutputSettings
from gpudcis.report import write_result

MAX_RUN_COUNT, MAX_TOTAL_S = 5, 10
"""Runs are repeated until either limit is reached, and the median run is reported."""


def time_analysis(detector: Any, slide: Path, mpp: float | None, cache: Path) -> dict[str, Any]:
    """Analyse `slide` and write its result files. Exits with the cause unless the status is `ok`."""
    with tempfile.TemporaryDirectory(dir=cache) as output_directory:
        start, cpu_start = time.perf_counter(), time.process_time()
        result = detector.analyse(slide, mpp)
        analysed = time.perf_counter()
        write_result(result, Path(output_directory), OutputSettings(), name=slide.name)
        end, cpu_end = time.perf_counter(), time.process_time()
    if result.status != "ok":
        sys.exit(result.error or f"{slide}: status {result.status}")
    stages = {name: seconds for name, seconds in result.timings_s.items() if name != "total"}
    return {
        "seconds": end - start,
        "cpu_seconds": cpu_end - cpu_start,
        "stages": stages | {"report": end - analysed},
        "tissue_mm2": result.tissue_mm2,
        "epithelium_mm2": result.epithelium_mm2,
        "regions": len(result.regions),
        "decoder": result.provenance["decoder"],
    }


def sample_gpu_memory(used_bytes: list[int]) -> None:
    """Append the used GPU memory every 50 ms. It is read from the driver: decoders allocate outside CuPy's pool."""
    import cupy

    while True:
        free, total = cupy.cuda.runtime.memGetInfo()
        used_bytes.append(total - free)
        time.sleep(0.05)


def main(slide: str, mpp: str, warm_up_slide: str, device: str, cache: str) -> None:
    detector = gpudcis.Detector(device=device)
    gpu_bytes: list[int] = []
    if device == "cuda":
        threading.Thread(target=sample_gpu_memory, args=(gpu_bytes,), daemon=True).start()
    time_analysis(detector, Path(warm_up_slide), None, Path(cache))
    runs: list[dict[str, Any]] = []
    while len(runs) < MAX_RUN_COUNT and sum(run["seconds"] for run in runs) < MAX_TOTAL_S:
        runs.append(time_analysis(detector, Path(slide), float(mpp) or None, Path(cache)))
    median_seconds = statistics.median_high(run["seconds"] for run in runs)
    figures = next(run for run in runs if run["seconds"] == median_seconds)
    figures |= {"runs": len(runs), "package": str(Path(gpudcis.__file__).parent)}
    print(json.dumps(figures | ({"gpu_gib": max(gpu_bytes) / 2**30} if gpu_bytes else {})))


if __name__ == "__main__":
    main(*sys.argv[1:])
