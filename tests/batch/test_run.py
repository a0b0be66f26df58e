"""The `run` command, with real worker processes."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import psutil


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_run_writes_each_result_and_rerun_skips(harness):
    names = ["a.1.svs", "a.2.svs", "x/s.svs", "x/s.tiff", "y/s.SVS", "é <b>.svs"]
    for name in names:
        harness.write_slide(name)
    first = harness.run_command("run")
    assert first.returncode == 0, first.stderr
    assert harness.read_statuses() == dict.fromkeys(names, "ok")
    assert all(harness.read_result(name)["flagged"] for name in names)
    events = [json.loads(line) for line in first.stderr.splitlines()]
    assert events[0]["device"] == "cpu"
    assert len({call["pid"] for call in harness.read_calls()}) == 1

    harness.write_slide("bad.svs", error="is truncated")
    second = harness.run_command("run")
    assert second.returncode == 1
    assert "is truncated" in second.stderr
    assert "Skipped 6" in second.stdout
    assert len(harness.read_calls()) == 7
    assert next(iter(harness.read_summary())) == "bad.svs"
    assert "bad.svs: " in harness.run_command("status").stdout


def test_worker_fault_retries_slide_and_batch_continues(harness):
    harness.write_settings(attempts=2, workers=2)
    harness.write_slide("a.svs", fault="corrupt_context", fault_count=1)
    harness.write_slide("b.svs", fault="memory", fault_count=1)
    harness.write_slide("c.svs", fault="killed", fault_count=1)
    harness.write_slide("d.svs", fault="segfault")
    harness.write_slide("e.svs")
    completed = harness.run_command("run")
    assert completed.returncode == 1
    assert "Traceback" not in completed.stderr
    assert harness.read_statuses() == {"a.svs": "ok", "b.svs": "ok", "c.svs": "ok", "d.svs": "failed", "e.svs": "ok"}
    assert [len(harness.read_calls(f"{name}.svs")) for name in "abcde"] == [2, 2, 2, 2, 1]
    assert "Segmentation fault" in harness.read_result("d.svs")["error"]
    assert harness.read_result("d.svs")["score"] is None


def test_hung_slide_fails_at_time_limit(harness):
    harness.write_settings(attempts=1, time_limit_s=1)
    harness.write_slide("a.svs", fault="hang")
    assert harness.run_command("run").returncode == 1
    assert "time limit of 1 s" in harness.read_summary()["a.svs"]["error"]
    assert has_exited(harness.read_calls()[0]["pid"])


def test_each_visible_gpu_gets_worker(harness):
    harness.environment |= {"FAKE_GPU_COUNT": "3", "CUDA_VISIBLE_DEVICES": "5,GPU-ab,2"}
    for name in "abc":
        harness.write_slide(f"{name}.svs", wait_for=str(harness.directory / "release"))
    process = harness.start_command("run")
    harness.wait_until(lambda: len(harness.read_calls()) == 3)
    (harness.directory / "release").touch()
    assert process.wait(120) == 0
    assert {call["gpu"].split(",")[0] for call in harness.read_calls()} == {"5", "GPU-ab", "2"}


def test_missing_gpu_is_usage_error(harness):
    harness.write_slide("a.svs")
    completed = harness.run_command("run", "--device", "cuda")
    assert (completed.returncode, completed.stderr) == (2, "error: no usable GPU\n")
    assert not (harness.output_directory / "a.svs").exists()


def test_threshold_must_be_between_0_and_1(harness):
    completed = harness.run_command("run", "--threshold", "nan")
    assert completed.returncode == 2
    assert "from 0 to 1" in completed.stderr


def test_kill_keeps_finished_results_and_stops_workers(harness):
    harness.write_slide("a.svs")
    harness.write_slide("b.svs", fault="hang", fault_count=2)
    for count, (number, status) in enumerate([(signal.SIGKILL, -9), (signal.SIGTERM, 143)], start=1):
        process = harness.start_command("run")
        harness.wait_until(lambda count=count: len(harness.read_calls("b.svs")) == count)
        process.send_signal(number)
        assert process.wait(60) == status
        harness.wait_until(lambda: has_exited(harness.read_calls()[-1]["pid"]))
        assert not (harness.output_directory / "b.svs").exists()
    assert harness.run_command("run").returncode == 0
    assert len(harness.read_calls("a.svs")) == 1
    assert harness.read_statuses() == {"a.svs": "ok", "b.svs": "ok"}
    assert not list((harness.output_directory / ".gpudcis/drafts").iterdir())


def test_second_run_waits_for_lock(harness):
    harness.write_slide("a.svs", wait_for=str(harness.directory / "release"))
    processes = [harness.start_command("run"), harness.start_command("run")]
    harness.wait_until(lambda: harness.read_events("waiting"))
    (harness.directory / "release").touch()
    assert [process.wait(120) for process in processes] == [0, 0]
    assert len(harness.read_calls()) == 1


def test_terminal_shows_progress_with_escaped_names(harness):
    harness.write_slide("[red]a\x1b.svs")
    master_fd, terminal_fd = pty.openpty()
    environment = {**harness.environment, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        harness.build_command("run"), cwd=harness.directory, env=environment, stdout=terminal_fd, stderr=terminal_fd
    )
    os.close(terminal_fd)
    output = b""
    with suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            output += chunk
    assert process.wait(120) == 0
    assert b"[red]a?.svs: flagged for DCIS" in output
    assert b"1 finished, 0 remaining" in output
    assert b'"event"' not in output


def test_scheduler_process_imports_no_array_library(harness):
    harness.write_slide("a.svs")
    command = harness.build_command("run")
    command.insert(1, "-Ximporttime")
    completed = subprocess.run(command, cwd=harness.directory, env=harness.environment, capture_output=True, text=True)
    assert completed.returncode == 0
    modules = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "gpudcis.batch.scheduler" in modules
    assert not modules & {"numpy", "shapely", "numba", "cv2", "pydicom", "s3fs", "requests"}
