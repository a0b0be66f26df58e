import time

import pytest
from typer import Typer
from typer.testing import CliRunner

from gpudcis.batch.monitoring.heartbeat import Heartbeat, write_heartbeat
from gpudcis.batch.state.store import ResultStore
from gpudcis.cli.status import show_status


@pytest.mark.parametrize(
    ("fields", "age_s", "expected"),
    [
        ({}, 0, [0, 0]),
        ({"problem": "s3://slides is unavailable"}, 0, [1, 0]),
        ({"problem": "no worker has made progress", "is_stalled": True}, 0, [1, 1]),
        ({}, 1000, [1, 1]),
    ],
)
def test_liveness_ignores_external_problems(tmp_path, fields, age_s, expected):
    def get_exit_codes():
        return [CliRunner().invoke(app, [str(tmp_path), option]).exit_code for option in ("--health", "--liveness")]

    app, store = Typer(), ResultStore(tmp_path)
    app.command()(show_status)
    assert store.try_lock()
    write_heartbeat(store, Heartbeat(command="watch", updated=time.time() - age_s, **fields))
    exit_codes = get_exit_codes()
    store.unlock()
    assert (exit_codes, get_exit_codes()) == (expected, [1, 1])
