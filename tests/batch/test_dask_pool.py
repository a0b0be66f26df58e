"""A real Dask scheduler and two workers on loopback."""

import json
import sys

import psutil


def test_run_survives_worker_crash_and_node_loss(harness):
    dask = [sys.executable, "-m", "dask"]
    loopback_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "s.json",
    ]
    harness.start_process([*dask, "scheduler", "--port", "0", *loopback_options], log_name="dask")
    nodes = [
        harness.start_process([*dask, "worker", "--nthreads", "1", "--no-nanny", *loopback_options], log_name="dask")
        for _ in range(2)
    ]
    harness.wait_until(lambda: (harness.directory / "dask").read_text().count("Registered to") == 2)
    address = json.loads((harness.directory / "s.json").read_text())["address"]
    for name in "ab":
        harness.write_slide(f"{name}.svs", wait_for=str(harness.directory / "release"))
    harness.write_slide("c.svs", fault="segfault", fault_count=1)
    harness.write_slide("d.svs", error="is truncated")

    process = harness.start_command("run", "--scheduler", address)
    killed_node = psutil.Process(harness.wait_until(lambda: harness.read_calls("a.svs"))[0]["pid"]).parent()
    assert killed_node.pid in [node.pid for node in nodes]
    killed_node.kill()
    (harness.directory / "release").touch()

    assert process.wait(180) == 1
    assert harness.read_statuses() == {"a.svs": "ok", "b.svs": "ok", "c.svs": "ok", "d.svs": "failed"}
    assert len(harness.read_calls("a.svs")) == len(harness.read_calls("c.svs")) == 2
    remaining_node = next(node for node in nodes if node.pid != killed_node.pid)
    harness.wait_until(lambda: not psutil.Process(remaining_node.pid).children())
