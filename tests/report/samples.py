"""Synthetic results for the tests of the result files."""

from pathlib import Path

import numpy as np
import shapely

from gpudcis.config.output import OutputSettings
from gpudcis.report import write_result
from gpudcis.result import Region, Result, ResultImages
from gpudcis.slides.info import SlideInfo

SLIDE = SlideInfo(4000, 3000, (0.5, 0.5), "vendor", "tiff")


def make_region(x, y, side=200, score=0.1, invasive=0.0, ink=None):
    return Region(shapely.box(x, y, x + side, y + side), score, invasive, (side / 2000) ** 2, ink)


def make_result(regions=None, **changes):
    """A slide of 2 × 1.5 mm; by default with two DCIS regions, a benign one and an invasive one."""
    if regions is None:
        regions = [
            make_region(400, 400, 600, 0.9, ink=0.7),
            make_region(2800, 2000, 200, 0.6, ink=0.25),
            make_region(2000, 400, 300, 0.3, ink=0.01),
            make_region(400, 2200, 400, 0.2, invasive=0.95, ink=0.5),
        ]
    rng = np.random.default_rng(0)
    tissue = rng.integers(0, 4, (15, 20), np.uint8).repeat(25, 0).repeat(25, 1)
    overview = np.clip(rng.normal((230, 180, 210), 6, (375, 500, 3)), 0, 255).astype(np.uint8)
    values = {
        "path": Path("/absent/slide.svs"),
        "status": "ok",
        "slide": SLIDE,
        "regions": regions,
        "threshold": 0.5,
        "invasive_threshold": 0.8,
        "tissue_mm2": 2.1,
        "epithelium_mm2": 0.6,
        "timings_s": {"tissue": 1.0, "total": 1.5},
        "provenance": {"versions": {"gpudcis": "1"}, "model_digest": "abc123", "device": "cpu", "settings": {"a": 1}},
        "pictures": ResultImages(tissue, overview),
    }
    return Result(**(values | changes))


def make_failed_result():
    return Result(Path("/absent/slide.svs"), "failed", "slide.svs: the file is truncated: copy it again")


def make_no_tissue_result():
    return make_result([], status="no_tissue", tissue_mm2=0.0, epithelium_mm2=0.0)


def write_sample(result, directory, *, name="slide.svs", patient=None, **settings):
    write_result(result, directory, OutputSettings(**settings), name=name, patient=patient)
    return directory
