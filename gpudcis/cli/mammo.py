"""`gpudcis mammo`: mammography descriptors, benchmark, training and prediction."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpudcis.errors import InputError

if TYPE_CHECKING:
    from gpudcis.mammography.process_pool import ProcessPool

_EXTRA_MODULES = ("curvelets", "joblib", "mahotas", "pywt", "skimage", "threadpoolctl")

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Describe and classify masses in mammograms (extra: mammo)."
)

Table = Annotated[Path, typer.Argument(help="A table from `mammo features`, or BCDR's own feature CSV.")]
Subset = Annotated[str | None, typer.Option(help="Only the rows with this value in the column `subset`.")]
AllLesions = Annotated[bool, typer.Option("--all-lesions", help="Include the lesions that are not masses.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the splits and the forests.")]
Jobs = Annotated[int | None, typer.Option(min=1, max=256, help="Processes to use.  [default: one for each core]")]


@app.command("features")
def extract_features(
    table: Annotated[Path, typer.Argument(help="A BCDR outlines table, or an index of patches.")],
    output: Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")],
    centre: Annotated[bool, typer.Option("--centre", help="Add hgd_centred: HGD about the lesion's centre.")] = False,
    subset: Subset = None,
    jobs: Jobs = None,
) -> None:
    """Compute the twelve descriptors of each lesion."""
    with _open_process_pool("Describing", jobs) as pool:
        from gpudcis.mammography.features import write_features

        row_count = write_features(table, output, pool, subset, centre)
    typer.echo(f"Described {row_count} lesions in {output}")


@app.command("benchmark")
def benchmark_features(
    table: Table,
    output: Annotated[Path, typer.Option("--out", "-o", help="The directory for the results; a partial run resumes.")],
    splits: Annotated[int, typer.Option(min=1, max=1000, help="For each view; doubled without views.")] = 50,
    shuffle: Annotated[bool, typer.Option("--shuffle-labels", help="A control: shows what chance gives.")] = False,
    subset: Subset = None,
    all_lesions: AllLesions = False,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Rank descriptors and classifiers by the protocol of Moura et al. 2013."""
    with _open_process_pool("Benchmarking", jobs) as pool:
        from gpudcis.mammography.benchmark import run_benchmark
        from gpudcis.mammography.dataset import read_dataset

        dataset = read_dataset(table, subset, all_lesions)
        ranking, summary = run_benchmark(dataset, output, pool, splits, seed, shuffle)
    typer.echo(f"{summary}\n{'features':26}median  nested  best on the test runs")
    for name, median, nested, variant, classifier, *_ in ranking:
        typer.echo(f"{name:26}{median:.3f}   {nested:.3f}   {classifier} {variant}".rstrip())
    typer.echo(f"Report: {output / 'report.html'}")


@app.command("train")
def train_classifier(
    table: Table,
    output: Annotated[Path, typer.Option("--out", "-o", help="A new directory for the model.")],
    features: Annotated[str | None, typer.Option(help="Such as hgd+clinical.  [default: the best]")] = None,
    classifier: Annotated[
        str | None, typer.Option(help="svm, forest, lmt, knn or bayes.  [default: the best but knn]")
    ] = None,
    subset: Subset = None,
    all_lesions: AllLesions = False,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Fit one descriptor and classifier to the whole table, and save them."""
    with _open_process_pool("Tuning", jobs) as pool:
        from gpudcis.mammography import training
        from gpudcis.mammography.dataset import read_dataset

        model = training.train_model(read_dataset(table, subset, all_lesions), output, pool, features, classifier, seed)
    typer.echo(f"Saved {model.features} with {model.classifier}, fitted to {model.images} images, in {output}")
    typer.echo(f"Its tuning AUC of {model.tuning_auc:.3f} is optimistic; expect the benchmark's nested AUC.")


@app.command("predict")
def predict_malignancy(
    model: Annotated[Path, typer.Argument(help="A directory from `mammo train`.")],
    table: Annotated[Path, typer.Argument(help="An outlines table, an index of patches or a table of descriptors.")],
    output: Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")],
    subset: Subset = None,
    jobs: Jobs = None,
) -> None:
    """Predict the probability of malignancy of each mass. For research, not diagnosis."""
    with _open_process_pool("Describing", jobs) as pool:
        from gpudcis.mammography import prediction

        scored_count, row_count = prediction.write_predictions(model, table, output, pool, subset)
    typer.echo(
        f"Scored {scored_count} of {row_count} rows in {output}"
        + "; its column `note` says why" * (scored_count < row_count)
    )


@contextmanager
def _open_process_pool(activity: str, jobs: int | None) -> Iterator["ProcessPool"]:
    """Yield a pool that reports progress: as a bar on a terminal, and otherwise as one line for each 10%."""
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise InputError(f"`gpudcis mammo` needs its extra (no {', '.join(missing)}): pip install 'gpudcis[mammo]'")
    from rich.console import Console
    from rich.progress import Progress

    from gpudcis.mammography.process_pool import ProcessPool

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(activity, total=None)

        def report_progress(completed_count: int, total: int) -> None:
            bar.update(task, completed=completed_count, total=total)
            if not console.is_terminal and completed_count * 10 // total > (completed_count - 1) * 10 // total:
                typer.echo(f"{activity}: {completed_count} of {total}", err=True)

        yield ProcessPool(jobs, report_progress)
