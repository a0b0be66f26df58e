"""Progress on standard error: progress bars on a terminal, lines of text elsewhere."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpudcis.batch.monitoring.events import JsonLinesHandler, attach_handler
from gpudcis.batch.monitoring.heartbeat import Heartbeat, HeartbeatListener
from gpudcis.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_MAX_SLIDE_BARS = 12


@contextmanager
def show_batch_progress() -> Iterator[list[HeartbeatListener]]:
    """Show log events within the block, and yield the listeners that update the progress bars."""
    if not sys.stderr.isatty():
        with attach_handler(JsonLinesHandler()):
            yield []
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=600) as bars:
        view = _TerminalView(bars)
        with attach_handler(view):
            yield [view.update_bars]


@contextmanager
def show_stage_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that shows one bar per stage on a terminal, and one line per 10% elsewhere."""
    from rich.console import Console
    from rich.progress import Progress

    task_ids: dict[str, TaskID] = {}
    printed_steps: set[tuple[str, int]] = set()
    with Progress(console=Console(stderr=True), disable=not sys.stderr.isatty(), speed_estimate_period=600) as bars:

        def report_progress(stage: str, fraction: float) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(stage, total=1)
            bars.update(task_ids[stage], completed=fraction)
            if bars.disable and (stage, int(10 * fraction)) not in printed_steps:
                printed_steps.add((stage, int(10 * fraction)))
                print(f"{stage}: {fraction:.0%}", file=sys.stderr, flush=True)

        yield report_progress


def make_printable(text: str) -> str:
    """Replace control characters and undecodable bytes, which a file name can contain, with `?`."""
    return "".join(character if character.isprintable() else "?" for character in text)


def format_counts(counts: dict[str, int]) -> str:
    """Return the result of `count_outcomes` as a phrase."""
    phrases = [f"{counts['ok']} analysed ({counts['flagged']} flagged)"]
    if counts["no_tissue"]:
        phrases.append(f"{counts['no_tissue']} with no tissue")
    return ", ".join([*phrases, f"{counts['failed']} failed"])


class _TerminalView(logging.Handler):
    """Prints events above one progress bar for the batch and one for each running slide."""

    def __init__(self, bars: "Progress") -> None:
        super().__init__()
        self._bars = bars
        self._batch_task_id = bars.add_task("Starting", total=None, note="")
        self._slide_task_ids: dict[str, TaskID] = {}
        self._is_busy = False

    def emit(self, record: Any) -> None:
        if record.event != "started":
            style = {logging.ERROR: "red", logging.WARNING: "yellow"}.get(record.levelno)
            if record.row and record.row.any_flagged:
                style = "bold magenta"
            message = make_printable(record.getMessage())
            self._bars.console.print(message, style=style, markup=False, highlight=False, emoji=False)

    def update_bars(self, heartbeat: Heartbeat) -> None:
        remaining_count = heartbeat.queued + len(heartbeat.running)
        if remaining_count and not self._is_busy:  # Idle time must not affect the estimate of the remaining time.
            self._bars.reset(self._batch_task_id)
        self._is_busy = bool(remaining_count)
        arriving = f", {len(heartbeat.arriving)} arriving" if heartbeat.arriving else ""
        self._bars.update(
            self._batch_task_id,
            description=f"{heartbeat.finished} finished, {remaining_count} remaining{arriving}",
            total=1,
            completed=heartbeat.completed_fraction,
            note=make_printable(heartbeat.problem or ""),
        )
        visible_slides = dict(list(heartbeat.running.items())[:_MAX_SLIDE_BARS])
        for name in self._slide_task_ids.keys() - visible_slides.keys():
            self._bars.remove_task(self._slide_task_ids.pop(name))
        for name, (stage, fraction) in visible_slides.items():
            if name not in self._slide_task_ids:
                self._slide_task_ids[name] = self._bars.add_task(f"  {make_printable(name)[-40:]}", total=1, note="")
            self._bars.update(self._slide_task_ids[name], completed=fraction, note=stage)
