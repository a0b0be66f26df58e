import os
import shutil

import pytest
from standardwebhooks import Webhook

from gpudcis.errors import InputError


def get_accepted(receiver):
    return [request for request in receiver.requests if request["status"] == 204]


def test_each_outcome_is_posted_once_with_valid_signature(harness, run_batch, receiver):
    harness.write_slide("a.svs", score=0.9)
    harness.write_slide("b.svs", error="is truncated")
    (harness.inbox / "m.csv").write_text("slide,patient,case\na.svs,P1,C1\nb.svs,,\n")
    for _ in range(2):
        run_batch(harness.inbox / "m.csv", remote={"webhook_url": receiver.url})
    verifier = Webhook(os.environ["GPUDCIS_WEBHOOK_SECRET"])
    finished, failed = (verifier.verify(request["body"], request["headers"]) for request in receiver.requests)
    assert (finished["type"], failed["type"]) == ("slide.finished", "slide.failed")
    assert [finished["data"][key] for key in ("slide", "flagged", "patient", "case")] == ["a.svs", True, "P1", "C1"]
    assert "is truncated" in failed["data"]["error"]
    assert [request["headers"]["Idempotency-Key"] for request in receiver.requests] == [finished["id"], failed["id"]]

    for threshold in (0.95, 0.5):  # Returning to an earlier state is a new event.
        run_batch(harness.inbox / "m.csv", threshold=threshold, remote={"webhook_url": receiver.url})
    assert len({request["id"] for request in receiver.requests}) == len(receiver.requests) == 4


@pytest.mark.parametrize("status", [None, 302, 401, 503])
def test_delivery_resumes_after_restart_with_same_key(harness, run_batch, receiver, status):
    harness.write_slide("1.tif", score=0.9)
    harness.write_slide("2.tif")
    receiver.get_status = lambda _: status
    with pytest.raises(InputError, match="outage_limit_s") as raised:
        run_batch(remote={"webhook_url": receiver.url, "outage_limit_s": 0})
    assert "secret" not in str(raised.value)
    assert harness.read_statuses() == {"1.tif": "ok", "2.tif": "ok"}

    harness.write_slide("1.tif", score=0.1)  # The superseded result is still owed.
    shutil.rmtree(harness.output_directory / ".gpudcis")
    receiver.get_status = lambda _: 204
    run_batch(remote={"webhook_url": receiver.url})
    accepted = {request["data"]["score"]: request["id"] for request in get_accepted(receiver)}
    assert accepted.keys() == {0.9, 0.7, 0.1}
    assert receiver.requests[0]["id"] == accepted[0.9]


def test_rejected_outcome_does_not_block_others(harness, run_batch, receiver):
    for name in "abc":
        harness.write_slide(f"{name}.svs")
    receiver.get_status = lambda payload: (
        400 if payload["data"]["slide"] == "a.svs" and len(get_accepted(receiver)) < 2 else 204
    )
    run_batch(remote={"webhook_url": receiver.url})
    assert get_accepted(receiver)[-1]["data"]["slide"] == "a.svs"
    assert len(get_accepted(receiver)) == 3


def test_killed_watcher_delivers_after_restart(harness, receiver):
    harness.write_settings(remote={"webhook_url": receiver.url})
    harness.write_slide("a.svs")
    receiver.get_status = lambda _: 503
    watcher = harness.start_command("watch")
    harness.wait_until(lambda: receiver.requests and harness.read_events("outage"))
    watcher.kill()
    watcher.wait()
    receiver.get_status = lambda _: 204
    harness.start_command("watch")
    assert harness.wait_until(lambda: get_accepted(receiver))[0]["id"] == receiver.requests[0]["id"]
    assert len(harness.read_calls()) == 1
    assert "secret" not in harness.read_log()


def test_webhook_requires_secret_and_url_without_credentials(harness, run_batch, receiver, monkeypatch):
    harness.write_slide("a.svs")
    with pytest.raises(InputError, match="credentials") as raised:
        run_batch(remote={"webhook_url": receiver.url.replace("//", "//user:hunter2@")})
    assert "hunter2" not in str(raised.value)
    monkeypatch.delenv("GPUDCIS_WEBHOOK_SECRET")
    with pytest.raises(InputError, match="GPUDCIS_WEBHOOK_SECRET"):
        run_batch(remote={"webhook_url": receiver.url})
    assert not receiver.requests
