"""Times only the work that stays on the host when there is a GPU, and prints the figures as JSON. It needs no GPU.

A first analysis records what the decoder, the kernels and the forests return, and a second one replays it. The time
that Python takes to launch kernels is therefore not included. Arguments: the slide and a directory for temporary files.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from gpudcis.pipeline.detector import Detector
from gpudcis.report import write_result
from gpudcis.slides.slide import PyramidSlide
from gpudcis.tissue import segmentation
from gpudcis.tissue.superpixels import SuperpixelExtractor

THREAD_COUNT = 16


def replay_calls(owner: Any, name: str, get_key: Callable[..., Hashable]) -> None:
    """Replace the function `name` of `owner` by one that runs only once for each key of its arguments."""
    function, outputs = getattr(owner, name), {}

    def call_once(*arguments: Any) -> Any:
        if (key := get_key(*arguments)) not in outputs:
            outputs[key] = function(*arguments)
        return outputs[key]

    setattr(owner, name, call_once)


def time_host_work(slide: Path, cache: Path) -> dict[str, float]:
    """Return the CPU seconds of all threads, and those of the calling thread, which runs all that is serial."""
    replay_calls(PyramidSlide, "read_region", lambda _, *window: window)
    replay_calls(SuperpixelExtractor, "read_tissue_block", lambda _, core, *__: core)
    replay_calls(segmentation, "_classify_block", lambda _, __, block: block.core)
    detector = Detector(device="cpu", threads=THREAD_COUNT)
    for _ in range(2):
        with tempfile.TemporaryDirectory(dir=cache) as directory:
            start, serial_start = time.process_time(), time.thread_time()
            write_result(detector.analyse(slide), Path(directory), detector.settings.output, name=slide.name)
            figures = {"seconds": time.process_time() - start, "serial_seconds": time.thread_time() - serial_start}
    return figures


if __name__ == "__main__":
    print(json.dumps(time_host_work(*map(Path, sys.argv[1:]))))
