"""The benchmark as one self-contained HTML page."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gpudcis.mammography.classifiers.registry import CLASSIFIERS
from gpudcis.mammography.dataset import CLINICAL, CLINICAL_SUFFIX
from gpudcis.mammography.ranking import FeatureSetRuns, RankingRow, get_group
from gpudcis.utils.templates import encode_data_url, write_page

_WIDTH_INCHES = 10
_COLORS = {"alone": "#56b4e9", "with clinical data": "#e69f00", CLINICAL: "#bbbbbb"}


def write_report(
    path: Path,
    summary: str,
    ranking: list[RankingRow],
    results: dict[str, FeatureSetRuns],
    wins: dict[str, dict[str, float]],
) -> None:
    """Write the ranking table and the three figures to the HTML file `path`."""
    figures = {
        "paper": _plot_ranking({name: runs.best_aucs for name, runs in results.items()}),
        "nested": _plot_ranking({name: runs.nested_aucs for name, runs in results.items()}),
        "wins": _plot_wins(wins),
    }
    images = {name: _render_figure(figure) for name, figure in figures.items()}
    write_page(path, "mammography/report.html", summary=summary, ranking=ranking, **images)


def _plot_ranking(aucs: dict[str, np.ndarray]) -> Figure:
    groups = sorted(set(map(get_group, aucs)) - {CLINICAL}) or [CLINICAL]
    figure = Figure((_WIDTH_INCHES, 1.4 + 0.28 * len(aucs) / len(groups)), layout="constrained")
    for axes, group in zip(figure.subplots(1, len(groups), sharex=True, squeeze=False)[0], groups, strict=True):
        medians = {name: float(np.median(aucs[name])) for name in aucs if get_group(name) in (group, CLINICAL)}
        names = sorted(medians, key=medians.__getitem__)
        artists = axes.boxplot(
            [aucs[name] for name in names],
            orientation="horizontal",
            tick_labels=[f"{name.removesuffix(CLINICAL_SUFFIX)}  {medians[name]:.3f}" for name in names],
            patch_artist=True,
            medianprops={"color": "black"},
            flierprops={"markersize": 3},
        )
        for box, name in zip(artists["boxes"], names, strict=True):
            box.set_facecolor(_COLORS[get_group(name)])
        axes.axvline(0.5, color="grey", linestyle=":")
        axes.set(title=group.capitalize(), xlabel="AUC")
    return figure


def _plot_wins(wins: dict[str, dict[str, float]]) -> Figure:
    figure = Figure((_WIDTH_INCHES, 3), layout="constrained")
    axes = figure.subplots()
    positions, width = np.arange(len(CLASSIFIERS)), 0.8 / len(wins)
    for i, (group, fractions) in enumerate(wins.items()):
        offset = (i + 0.5) * width - 0.4
        bars = axes.bar(positions + offset, list(fractions.values()), width, label=group, color=_COLORS[group])
        axes.bar_label(bars, fmt="{:.0%}")
    axes.set_xticks(positions, list(CLASSIFIERS))
    axes.set_ylabel("Fraction of wins")
    axes.margins(y=0.15)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _render_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return encode_data_url(buffer.getvalue(), "image/png")
