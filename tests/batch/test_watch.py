"""The `watch` and `status` commands, with real worker processes."""

import json
import shutil
import signal
import socket
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


def test_watch_processes_backlog_and_new_replaced_and_retried_slides(harness):
    harness.output_directory = harness.inbox / "results"
    harness.write_slide("old.svs")
    harness.write_slide("bad.svs", error="is truncated")
    watcher = harness.start_command("watch")
    harness.wait_until(lambda: harness.read_statuses() == {"old.svs": "ok", "bad.svs": "failed"})

    (harness.output_directory / "image.png").write_text("{}")
    harness.write_slide("day/new.svs")
    harness.write_slide("old.svs", score=0.2)
    harness.wait_until(
        lambda: "day/new.svs" in harness.read_summary() and harness.read_summary()["old.svs"]["flagged"] == "false"
    )
    assert len(harness.read_calls("bad.svs")) == 1

    watcher.send_signal(signal.SIGUSR1)
    shutil.rmtree(harness.output_directory / "day")
    harness.wait_until(lambda: len(harness.read_events("finished")) == 6)
    assert len(harness.read_calls("bad.svs")) == len(harness.read_calls("new.svs")) == 2

    second = harness.run_command("watch")
    assert second.returncode == 2
    assert f"process {watcher.pid}" in second.stderr
    status = json.loads(harness.run_command("status", "--json").stdout)
    assert status["counts"] == {"ok": 2, "flagged": 1, "no_tissue": 0, "failed": 1}
    assert harness.run_command("status", "--health").returncode == 0

    watcher.terminate()
    assert watcher.wait(60) == 0
    assert harness.run_command("status", "--health").returncode == 1
    assert len(harness.read_calls()) == 6


def test_slide_replaced_during_analysis_gets_new_result(harness):
    harness.write_slide("a.svs", score=0.9, wait_for=str(harness.directory / "release"))
    harness.start_command("watch")
    harness.wait_until(harness.read_calls)
    harness.write_slide("a.svs", score=0.1)
    (harness.directory / "release").touch()
    assert [event["score"] for event in harness.wait_until(lambda: harness.read_events("finished"))] == [0.1]


def test_full_disk_pauses_and_fails_health_check(harness):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    harness.write_settings(min_free_mb=1e15, metrics_port=port)
    harness.write_slide("a.svs")
    harness.start_command("watch")
    assert "is full" in harness.wait_until(lambda: harness.read_events("paused"))[0]["message"]
    harness.wait_until(lambda: "is full" in harness.run_command("status", "--health").stdout)
    assert harness.run_command("status", "--liveness").returncode == 0
    page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    assert values["gpudcis_healthy",] == 0
    assert values["gpudcis_pending_slides", "queued"] == 1
    assert not harness.read_calls()


def test_disk_full_error_does_not_count_as_attempt(harness):
    harness.write_settings(attempts=1)
    harness.write_slide("a.svs", fault="disk_full", fault_count=1)
    assert harness.start_command("run").wait(120) == 0
    assert harness.read_events("paused")
    assert harness.read_events("resumed")


def test_watch_applies_manifests_and_forgets_deleted_results(harness):
    def get_specimen(name):
        row = harness.read_summary().get(name, {})
        return [row.get(key) for key in ("patient", "case", "block")]

    harness.write_slide("day/a.svs")
    harness.write_slide("b.svs")
    (harness.inbox / "day/cases.csv").write_text("Slide;Patient ID;Case;Block;mpp\na.svs;Secret;C1;A1;0,25\n")
    (harness.inbox / "scanner.csv").write_text("time,message\n1,started\n")
    harness.start_command("watch")
    harness.wait_until(lambda: harness.read_statuses() == {"day/a.svs": "ok", "b.svs": "ok"})
    assert get_specimen("day/a.svs") == ["Secret", "C1", "A1"]

    (harness.inbox / "late.csv").write_text("slide,patient,mpp\nb.svs,P2,wrong\n")
    harness.wait_until(lambda: harness.read_statuses().get("late.csv") == "failed")
    (harness.inbox / "late.csv").write_text("slide,patient,case\nb.svs,P2,C2\n")
    harness.wait_until(lambda: get_specimen("b.svs") == ["P2", "C2", ""] and "late.csv" not in harness.read_summary())
    assert {call["slide"]: call["mpp"] for call in harness.read_calls()} == {"a.svs": 0.25, "b.svs": None}
    assert len(harness.read_calls()) == 2

    shutil.rmtree(harness.inbox / "day")
    shutil.rmtree(harness.output_directory / "day")
    harness.wait_until(lambda: list(harness.read_summary()) == ["b.svs"])
    assert "Secret" not in (harness.output_directory / ".gpudcis/ledger.jsonl").read_text() + harness.read_log()
