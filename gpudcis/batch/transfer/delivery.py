"""Delivers outcomes at least once. The journal records what each destination has received, so a restart resumes."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpudcis.batch.state.journal import Journal, JournalEntry
from gpudcis.batch.transfer.destinations import WEBHOOK_ID, Destination
from gpudcis.batch.transfer.outage import OutageTracker, run_in_background
from gpudcis.remote.base import RemoteError

_MAX_BATCH_SIZE = 256
_MAX_BATCH_TIME_S = 1
"""A batch starts no further delivery after this time, so that progress is recorded promptly."""


@dataclass
class _Channel:
    destination: Destination
    outage: OutageTracker
    pending_names: OrderedDict[str, None] = field(default_factory=OrderedDict)
    batch: list[JournalEntry] = field(default_factory=list)
    future: Future[tuple[int, str | None]] | None = None


class DeliveryQueue:
    """Sends the entries of `journal` to `destinations`. Only the transfers run outside the calling thread."""

    def __init__(
        self,
        journal: Journal,
        output_directory: Path,
        destinations: Sequence[Destination],
        outage_limit_s: float | None,
    ) -> None:
        self._journal, self._output_directory = journal, output_directory
        self._channels = [_Channel(destination, OutageTracker(outage_limit_s)) for destination in destinations]

    @property
    def pending_count(self) -> int:
        """The number of deliveries that were outstanding at the last `update`."""
        return sum(len(channel.pending_names) + len(channel.batch) for channel in self._channels)

    @property
    def problem(self) -> str | None:
        """The current outage, if any."""
        channels = (channel for channel in self._channels if channel.pending_names or channel.batch)
        return next((channel.outage.problem for channel in channels if channel.outage.problem), None)

    def update(self) -> None:
        """Record finished deliveries and start further ones."""
        for channel in self._channels:
            if channel.future and channel.future.done():
                self._finish_batch(channel, *channel.future.result())
        changed_names = self._journal.pop_changed_names()
        for channel in self._channels:
            channel.pending_names |= {name: None for name in changed_names if self._get_due_entry(channel, name)}
            if not channel.future and not channel.outage.get_delay_s():
                self._start_batch(channel)

    def check_outage(self) -> None:
        """Raise `InputError` if deliveries to a destination have been failing for the outage limit."""
        for channel in self._channels:
            if channel.pending_names:
                channel.outage.check_limit()

    def _get_due_entry(self, channel: _Channel, name: str) -> JournalEntry | None:
        entry, identifier = self._journal.get_entry(name), channel.destination.identifier
        if not entry or not entry.event_id or identifier in entry.delivered_to:
            return None
        # The webhook comes last, so that its receiver finds the result in the bucket and the PACS.
        others = {other.destination.identifier for other in self._channels if other is not channel}
        return entry if identifier != WEBHOOK_ID or others <= set(entry.delivered_to) else None

    def _start_batch(self, channel: _Channel) -> None:
        while channel.pending_names and len(channel.batch) < _MAX_BATCH_SIZE:
            if entry := self._get_due_entry(channel, channel.pending_names.popitem(last=False)[0]):
                channel.batch.append(entry)
        if channel.batch:
            deliver = partial(_deliver_batch, channel.destination, channel.batch, self._output_directory)
            channel.future = run_in_background(deliver)

    def _finish_batch(self, channel: _Channel, delivered_count: int, error: str | None) -> None:
        batch, channel.batch, channel.future = channel.batch, [], None
        for delivered in batch[:delivered_count]:
            entry = self._journal.get_entry(delivered.name)
            if entry and entry.event_id == delivered.event_id:
                delivered_to = (*entry.delivered_to, channel.destination.identifier)
                self._journal.put_entry(entry.model_copy(update={"delivered_to": delivered_to}))
        for entry in reversed(batch[delivered_count:]):
            channel.pending_names[entry.name] = None
            channel.pending_names.move_to_end(entry.name, last=False)
        if delivered_count:
            channel.outage.record_success()
        if error:  # An outcome that is always rejected must not block the others.
            channel.pending_names.move_to_end(batch[delivered_count].name)
            channel.outage.record_failure(error)


def _deliver_batch(
    destination: Destination, batch: list[JournalEntry], output_directory: Path
) -> tuple[int, str | None]:
    """Return how many entries were delivered, and the error of the next one, if it failed."""
    deadline = time.monotonic() + _MAX_BATCH_TIME_S
    for index, entry in enumerate(batch):
        if index and time.monotonic() > deadline:
            return index, None
        try:
            destination.deliver_outcome(entry, output_directory / entry.name)
        except RemoteError as error:
            return index, str(error)
        except Exception as error:  # A damaged result file must not end the instance.
            return index, f"{output_directory / entry.name}: cannot be delivered ({type(error).__name__})"
    return len(batch), None
