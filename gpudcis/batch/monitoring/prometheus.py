"""Prometheus metrics. They contain no slide names."""

import logging
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from gpudcis.batch.monitoring.heartbeat import Heartbeat
from gpudcis.errors import InputError


class PrometheusExporter(logging.Handler):
    """Counts log events and serves the metrics on `address` and `port`. Raises `InputError` if it cannot bind."""

    def __init__(self, address: str, port: int) -> None:
        registry = CollectorRegistry()
        try:
            self._server, _ = start_http_server(port, address, registry)
        except OSError as error:
            raise InputError(f"cannot serve metrics on {address} port {port}: {error.strerror}") from error
        super().__init__()
        ProcessCollector(registry=registry)
        options: dict[str, Any] = {"namespace": "gpudcis", "registry": registry}
        self._start_times: dict[str, float] = {}
        self._slides = Counter("slides", "Slides finished", ["status"], **options)
        self._flagged = Counter("flagged_slides", "Slides flagged for DCIS or invasion", **options)
        self._retries = Counter("retries", "Attempts lost to a crash, a timeout or a changing file", **options)
        self._duration = Histogram("slide_seconds", "Time per slide", buckets=[2**n for n in range(-2, 13)], **options)
        self._pending = Gauge("pending_slides", "Slides not yet finished", ["state"], **options)
        self._healthy = Gauge("healthy", "0 while the work is paused or stalled", **options)
        self._last_tick = Gauge("last_tick_timestamp_seconds", "Time of the scheduler's last iteration", **options)
        for status in ("ok", "no_tissue", "failed"):
            self._slides.labels(status)

    def emit(self, record: Any) -> None:
        """Update the counters and the histogram from one event."""
        if record.event == "started":
            self._start_times[record.fields["slide"]] = record.created
        elif record.event == "retry":
            self._retries.inc()
        elif record.event == "finished":
            self._slides.labels(record.row.status).inc()
            self._flagged.inc(record.row.any_flagged)
            if start_time := self._start_times.pop(record.row.slide, None):
                self._duration.observe(record.created - start_time)

    def update_gauges(self, heartbeat: Heartbeat) -> None:
        """Set the gauges from `heartbeat`."""
        self._pending.labels("arriving").set(len(heartbeat.arriving))
        self._pending.labels("queued").set(heartbeat.queued)
        self._pending.labels("running").set(len(heartbeat.running))
        self._healthy.set(heartbeat.problem is None)
        self._last_tick.set_to_current_time()

    def close(self) -> None:
        """Stop the HTTP server."""
        self._server.shutdown()
        self._server.server_close()
        super().close()
