"""Polls an `s3://` prefix or a DICOMweb server."""

import time
from functools import partial

from gpudcis.batch.discovery.inputs import create_remote_input
from gpudcis.batch.discovery.watcher import InboxManifests, TableFile, Watcher
from gpudcis.batch.jobs import SlideInput
from gpudcis.batch.transfer.outage import OutageTracker
from gpudcis.config import Settings
from gpudcis.remote import open_source
from gpudcis.remote.base import RemoteError, RemoteUnavailableError


class RemoteWatcher(Watcher):
    """Reports every stable slide at `url` at every poll, so that a slide whose download failed is tried again.

    A refusal of the first request, as for invalid credentials, ends the watcher; any later error is an outage.
    """

    def __init__(self, url: str, settings: Settings, known_fingerprints: dict[str, str | None]) -> None:
        self._source = open_source(url)
        super().__init__(self._source.display_url, settings.remote.poll_s, settings.batch.time_limit_s)
        self._settle_s, self._known_fingerprints = settings.remote.settle_s, known_fingerprints
        self._manifests = InboxManifests(settle_s=0)
        self._outage = OutageTracker(limit_s=None)
        self._change_times: dict[tuple[str, str], float] = {}
        self._has_connected = False

    def poll(self) -> None:
        self._last_progress_time = time.monotonic()
        if self._ready or self._outage.get_delay_s():
            return
        try:
            listing = self._source.list_slides()
            self._manifests.update_tables(
                {
                    name: TableFile(table.version, table.modified_time, partial(self._source.read_manifest, table))
                    for name, table in listing.tables.items()
                }
            )
        except RemoteError as error:
            if not self._has_connected and not isinstance(error, RemoteUnavailableError):
                raise
            self._outage.record_failure(str(error))
        else:
            self._has_connected = True
            self._outage.record_success()
            self._set_errors(self._manifests.get_errors())
            self._report_slides([create_remote_input(slide) for slide in listing.slides])
        self._problem = self._outage.problem

    def _report_slides(self, slides: list[SlideInput]) -> None:
        now, change_times, arriving = time.monotonic(), {}, {}
        self._requested_names.clear()
        for slide in slides:
            assert slide.remote
            version = slide.name, slide.fingerprint
            change_times[version] = change_time = self._change_times.get(version, now)
            is_known = self._known_fingerprints.get(slide.name) == slide.fingerprint
            if slide.remote.can_grow and not is_known and now - change_time < self._settle_s:
                arriving[slide.name] = "is new or still changing"
            else:
                urls = [slide.source, *(f"s3://{part.identifier}" for part in slide.remote.parts)]
                self._ready.append(self._manifests.apply_entry(slide, urls))
        self._change_times, self.arriving = change_times, arriving
