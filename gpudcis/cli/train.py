"""`gpudcis train tissue|network|regions`."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpudcis.cli import options
from gpudcis.errors import InputError

if TYPE_CHECKING:
    from gpudcis.config import Settings
    from gpudcis.manifest import ManifestEntry
    from gpudcis.training.adaptation import Comparison


class PartChoice(StrEnum):
    tissue = "tissue"
    network = "network"
    regions = "regions"


def train_model(
    part: Annotated[
        PartChoice,
        typer.Argument(help="tissue learns from masks and outlines; network and regions from labels and outlines."),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", "-o", metavar="MODEL_DIR", help="The directory for the new model.")
    ],
    manifest: Annotated[Path | None, typer.Argument(metavar="[MANIFEST]", help="The labelled slides, as CSV.")] = None,
    reviews: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Train regions on the decisions made with `gpudcis serve OUT`.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Fit a new region classifier, instead of adapting the base model's.")
    ] = False,
    device: options.Device = options.DeviceChoice.auto,
    model: Annotated[
        Path | None,
        typer.Option(metavar="BASE", help="The base model. Default: the one in MODEL_DIR, or else the bundled one."),
    ] = None,
    config: options.Config = None,
) -> None:
    """Adapt the region classifier to your own slides or reviews, or train new tissue forests or a new network.

    Exits with status 1, and writes no model, if the adapted classifier is worse than the base on held-out patients.
    """
    if (manifest is None) == (reviews is None) or (reviews and part != "regions"):
        raise InputError("give either a MANIFEST or, for `train regions` only, --reviews OUT")
    from gpudcis.cli.progress import show_stage_progress
    from gpudcis.config import load_settings
    from gpudcis.kernels.device import select_device
    from gpudcis.models.bundle import MANIFEST_FILE_NAME, load_bundle
    from gpudcis.models.serialization import MODEL_CARD_FILE_NAME
    from gpudcis.training.adaptation import adapt_regions
    from gpudcis.training.sampling import Sampler
    from gpudcis.training.train import train_network, train_regions, train_tissue
    from gpudcis.utils.resources import read_resource_limits

    # Default to the model in the output directory, so that each run builds on the previous one.
    base = load_bundle(model or (output_directory if (output_directory / MANIFEST_FILE_NAME).exists() else None))
    settings, selected_device = load_settings(config), select_device(device)
    with _open_entries(manifest, reviews, settings) as entries, show_stage_progress() as report_progress:
        typer.echo(f"Training on the {selected_device.name} device, from the model in {base.directory}", err=True)
        sampler = Sampler(settings, selected_device, read_resource_limits().cpu_count, report_progress)
        if part == "tissue":
            train_tissue(sampler, entries, output_directory, base)
        elif part == "network":
            train_network(sampler, entries, output_directory, base)
        elif not from_scratch:
            outcome = adapt_regions(sampler, entries, output_directory, base)
            typer.echo(_format_comparison(outcome.comparison))
            if not outcome.is_written:
                typer.echo("No model was written: the adapted model is worse. Check the labels, or add more patients.")
                raise typer.Exit(1)
        elif regions := train_regions(sampler, entries, output_directory, base).regions:
            auc = regions.record["cross_validation"].get("auc", "not measured")
            typer.echo(f"Threshold {regions.threshold}; cross-validated AUC {auc}")
    typer.echo(f"The model is in {output_directory}; read its {MODEL_CARD_FILE_NAME}, and use it with --model")


@contextmanager
def _open_entries(manifest: Path | None, reviews: Path | None, settings: "Settings") -> Iterator[list["ManifestEntry"]]:
    from gpudcis.manifest import read_manifest
    from gpudcis.training.cache import FeatureCache
    from gpudcis.training.reviews import open_reviewed_entries

    if manifest:
        yield read_manifest(manifest, require_patient=True)
    elif reviews:
        with open_reviewed_entries(reviews, FeatureCache(settings.training.cache)) as reviewed:
            typer.echo(f"Learning from the decisions on {len(reviewed.entries)} slide(s).")
            if names := reviewed.unavailable_names:
                typer.echo(f"Left out {len(names)} slide(s) whose file is missing or replaced: {names[:10]}")
            if count := reviewed.unknown_patient_count:
                typer.echo(f"{count} slide(s) have no patient or case, so each counts as a different patient.")
            yield reviewed.entries


def _format_comparison(comparison: "Comparison") -> str:
    base, adapted = comparison.base_errors, comparison.adapted_errors
    rows = {
        f"Missed lesions, of {comparison.lesion_count}": (base.missed_lesions, adapted.missed_lesions),
        f"False flags, of {comparison.benign_count} benign": (base.false_flags, adapted.false_flags),
        "DCIS and invasive confused": (base.wrong_class, adapted.wrong_class),
        "Errors in total": (base.total, adapted.total),
        "Flags on unlabelled regions": comparison.unlabeled_flag_counts,
    }
    lines = [f"{f'Regions of {comparison.patient_count} held-out patients':36}{'base':>8}{'adapted':>9}"]
    lines += [f"{title:36}{base_count:8}{adapted_count:9}" for title, (base_count, adapted_count) in rows.items()]
    if comparison.seen_slide_count:
        lines.append(
            f"The base was trained on {comparison.seen_slide_count} of the slides: both columns are optimistic."
        )
    return "\n".join(lines)
