"""Rebuilds the bundled model: `python model-recipe/build.py DATA`.

DATA contains `epithelium`, `fields`, `ducts` and `patches`. The steps are cached, so an interrupted run resumes.
"""

import sys
from pathlib import Path

from left_out import (
    analyse_left_out_images,
    collect_left_out_samples,
    get_left_out_directory,
    select_thresholds,
)
from recipe import (
    CALIBRATION_SPLIT,
    DIAGNOSED_SOURCES,
    PATIENT_SPLITS,
    SPLITS,
    create_sampler,
    create_synthetic_entry,
    is_left_out,
    read_forest_entries,
    read_training_entries,
)

from gpudcis.cli.progress import show_stage_progress
from gpudcis.models.bundle import BUNDLED_MODEL_DIRECTORY, load_bundle
from gpudcis.training.train import fit_region_part, train_network, train_tissue, write_region_part
from gpudcis.utils.progress import ProgressCallback

PATIENT_STEP_COUNT, SOURCE_STEP_COUNT = 5000, 2000
"""The networks that leave images out are trained for less long than the bundled one, to bound the build's time."""


def build_networks(data_directory: Path, report_progress: ProgressCallback) -> None:
    """Train one network for each split, and the bundled one on all."""
    entries = {name: read_training_entries(data_directory, name) for name in (*DIAGNOSED_SOURCES, "epithelium")}
    entries["synthetic"] = [create_synthetic_entry()]
    for split in SPLITS:
        step_count = PATIENT_STEP_COUNT if split in PATIENT_SPLITS else SOURCE_STEP_COUNT
        sampler = create_sampler("network", report_progress, network_steps=step_count)
        others = [entry for name in entries for entry in entries[name] if not is_left_out(split, name, entry)]
        train_network(sampler, others, get_left_out_directory(split), load_bundle(None))
    all_entries = [entry for name in entries for entry in entries[name]]
    train_network(create_sampler("network", report_progress), all_entries, BUNDLED_MODEL_DIRECTORY, load_bundle(None))


def build_region_classifier(data_directory: Path, report_progress: ProgressCallback) -> None:
    """Fit the region classifier and its thresholds to a network's outputs on patients that it has not seen."""
    samples, sampler = (
        collect_left_out_samples(data_directory, CALIBRATION_SPLIT),
        create_sampler("regions", report_progress),
    )
    base = load_bundle(None)
    part, contents = fit_region_part(sampler, samples, base)
    write_region_part(BUNDLED_MODEL_DIRECTORY, base, part, contents)
    images = analyse_left_out_images(data_directory, CALIBRATION_SPLIT)
    threshold, invasive_threshold = select_thresholds(images, load_bundle(None).load_region_model())
    # The fit's own metrics are for its own thresholds; docs/accuracy.md has those for these.
    record = {name: value for name, value in part.record.items() if name != "cross_validation"}
    part = part.model_copy(update={"threshold": threshold, "invasive_threshold": invasive_threshold, "record": record})
    write_region_part(BUNDLED_MODEL_DIRECTORY, base, part, contents)


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    with show_stage_progress() as report_progress:
        entries = read_forest_entries(data_directory)
        train_tissue(create_sampler("tissue", report_progress), entries, BUNDLED_MODEL_DIRECTORY, None)
        build_networks(data_directory, report_progress)
        build_region_classifier(data_directory, report_progress)
