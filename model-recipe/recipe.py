"""The bundled model's training data and settings."""

import csv
import dataclasses
import functools
import json
import zlib
from pathlib import Path

import shapely

from gpudcis.config import load_settings
from gpudcis.diagnostics.synthetic import MPP, draw_slide
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry, read_manifest
from gpudcis.training.sampling import Sampler
from gpudcis.utils.progress import ProgressCallback
from gpudcis.utils.resources import read_resource_limits

RECIPE_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY = RECIPE_DIRECTORY.parent / "build" / "model-recipe"
DIAGNOSED_SOURCES = ("fields", "ducts", "patches")
CALIBRATION_SPLIT, TEST_SPLIT = PATIENT_SPLITS = ("calibration", "test")
"""Each is about a third of every source's patients. Nothing is fitted to the test patients, or chosen on them."""
SPLITS = (*PATIENT_SPLITS, *DIAGNOSED_SOURCES)
"""What a network is trained without: some patients, or one whole source."""
SYNTHETIC_SEED = 1000
"""Not a seed of the demo or the tests."""


def create_sampler(part: str, report_progress: ProgressCallback, **training_overrides: object) -> Sampler:
    """Return a CPU sampler with the settings of `part`, which is `tissue`, `network` or `regions`."""
    settings = load_settings(RECIPE_DIRECTORY / f"{part}.yaml")
    settings = settings.model_copy(update={"training": settings.training.model_copy(update=training_overrides)})
    return Sampler(settings, CPU, read_resource_limits().cpu_count, report_progress)


def is_left_out(split: str, source: str, entry: ManifestEntry) -> bool:
    """Return whether `split`, one of `SPLITS`, leaves out the image `entry` of `source`."""
    if split not in PATIENT_SPLITS or source not in DIAGNOSED_SOURCES:
        return source == split
    # Neighbouring slide numbers of the patches are often from one patient.
    group = str(int(entry.patient) // 4) if source == "patches" else entry.patient
    return zlib.crc32(group.encode()) % 3 == PATIENT_SPLITS.index(split)


def read_source_entries(data_directory: Path, source: str) -> list[ManifestEntry]:
    """Return the images of `source` with its own labels."""
    return read_manifest(data_directory / source / "manifest.csv")


@functools.cache
def read_diagnoses() -> dict[str, str | None]:
    """Return the model-labelled diagnoses by `SOURCE/STEM`; None withdraws the source's own label."""
    with (RECIPE_DIRECTORY / "diagnoses.csv").open(encoding="utf-8") as file:
        return {row["image"]: row["label"] or None for row in csv.DictReader(file)}


def read_training_entries(data_directory: Path, source: str) -> list[ManifestEntry]:
    """Return the images of `source` with the model-labelled diagnoses and outlines added to its own labels."""
    entries = []
    for entry in read_source_entries(data_directory, source):
        name = f"{source}/{entry.slide.stem}"
        label = read_diagnoses().get(name, "invasive" if entry.mask else entry.label)
        paths = [entry.annotations if label else None, RECIPE_DIRECTORY / "outlines" / f"{name}.geojson"]
        features = [
            each for path in paths if path and path.exists() for each in json.loads(path.read_bytes())["features"]
        ]
        if label or features:
            entries.append(dataclasses.replace(entry, label=label, annotations=_write_features(name, features)))
    return entries


def read_forest_entries(data_directory: Path) -> list[ManifestEntry]:
    """Return the images with epithelium masks, and the fields with model-labelled tissue outlines."""
    fields = [entry for entry in read_training_entries(data_directory, "fields") if entry.annotations]
    return read_source_entries(data_directory, "epithelium") + fields


def create_synthetic_entry() -> ManifestEntry:
    """Draw one synthetic slide, so that the network also recognises the drawn ducts of `gpudcis demo`."""
    path = WORK_DIRECTORY / "synthetic.tif"
    path.parent.mkdir(parents=True, exist_ok=True)
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(duct.outline),
            "properties": {"classification": {"name": "DCIS" if duct.is_dcis else "Benign"}},
        }
        for duct in draw_slide(path, seed=SYNTHETIC_SEED)
    ]
    annotations = _write_features("synthetic", features)
    return ManifestEntry(
        slide=path, name="synthetic", label="benign", patient="synthetic", annotations=annotations, mpp=MPP
    )


def _write_features(name: str, features: list[dict]) -> Path | None:
    if not features:
        return None
    path = WORK_DIRECTORY / f"{name}.geojson"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path
