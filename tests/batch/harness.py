import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.batch.fakes import read_calls

_TIMEOUT_S = 240


class BatchHarness:
    """An inbox, an output directory and a settings file in `directory`, with the commands that use them."""

    def __init__(self, directory, use_fake_detector=True):
        self.directory, self.inbox, self.output_directory = directory, directory / "in", directory / "out"
        self.inbox.mkdir()
        self.module = "tests.batch.fake_cli" if use_fake_detector else "gpudcis"
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "FAKE_DETECTOR_CALLS": str(directory / "calls"),
        }
        self.processes = []
        self.write_settings()

    def write_settings(self, remote=None, **batch):
        settings = {"batch": {"workers": 1, "poll_s": 0.1, "settle_s": 0.2, **batch}}
        (self.directory / "settings.yaml").write_text(yaml.safe_dump(settings | ({"remote": remote} if remote else {})))

    def write_slide(self, name, **script):
        path = self.inbox / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(script))
        return path

    def build_command(self, name, *options):
        arguments = [self.inbox, "-o", self.output_directory, "--config", "settings.yaml"]
        arguments = [self.output_directory] if name == "status" else arguments
        return [sys.executable, "-m", self.module, name, *map(str, arguments), *options]

    def run_command(self, name, *options):
        command = self.build_command(name, *options)
        return subprocess.run(
            command, cwd=self.directory, env=self.environment, capture_output=True, text=True, timeout=600
        )

    def start_command(self, name, *options):
        return self.start_process(self.build_command(name, *options))

    def start_process(self, command, log_name="log"):
        with (self.directory / log_name).open("a") as file:
            self.processes.append(subprocess.Popen(command, cwd=self.directory, env=self.environment, stderr=file))
        return self.processes[-1]

    def read_log(self):
        path = self.directory / "log"
        return path.read_text() if path.exists() else ""

    def read_events(self, name):
        return [event for event in map(json.loads, self.read_log().split("\n")[:-1]) if event["event"] == name]

    def read_calls(self, name=None):
        return [call for call in read_calls(self.directory / "calls") if name in (None, call["slide"])]

    def read_result(self, name):
        return json.loads((self.output_directory / name / "result.json").read_text())

    def read_summary(self, name="summary.csv"):
        if not (self.output_directory / name).exists():
            return {}
        with (self.output_directory / name).open(encoding="utf-8-sig", newline="") as file:
            return {row["slide"]: row for row in csv.DictReader(file)}

    def read_statuses(self):
        return {name: row["status"] for name, row in self.read_summary().items()}

    def wait_until(self, condition, interval_s=0.05):
        deadline = time.monotonic() + _TIMEOUT_S
        while not (value := condition()):
            assert time.monotonic() < deadline, self.read_log()[-3000:]
            time.sleep(interval_s)
        return value

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
