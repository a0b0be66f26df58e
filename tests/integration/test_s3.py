"""Object storage, against SeaweedFS."""

import json
import shutil
import threading
from pathlib import Path
from uuid import uuid4

import botocore.config
import botocore.session
import numpy as np
import pytest
from PIL import Image

import gpudcis
from gpudcis.batch.api import iterate_results
from gpudcis.batch.discovery.inputs import collect_slides
from gpudcis.batch.run_config import create_run_config
from gpudcis.config import Settings
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.errors import InputError
from gpudcis.remote import fetch_slide, s3
from gpudcis.slides.digest import compute_slide_digest
from tests.batch import fakes
from tests.integration.servers import PASSWORD, USERNAME, KillingProxy, create_seaweedfs
from tests.slides.dicom_writer import write_series

BUCKET = "slides"
LARGE_PADDING = "x" * 3_000_000


def create_client(server):
    config = botocore.config.Config(proxies={}, retries={"total_max_attempts": 1})
    credentials = {"aws_access_key_id": USERNAME, "aws_secret_access_key": PASSWORD}
    return botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=server.url, config=config, **credentials
    )


def check_writable(server):
    client = create_client(server)
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket=BUCKET)
    client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 5000)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    if not (executable := shutil.which("weed")):
        pytest.skip("SeaweedFS (`weed`) is not on PATH; install it from conda-forge")
    storage, gateway = create_seaweedfs(executable, tmp_path_factory.mktemp("s3"), check_writable)
    try:
        storage.start()
        yield gateway
    finally:
        gateway.kill()
        storage.kill()


class Prefix:
    """A unique prefix, read and written with botocore. The product reaches it through `proxy`."""

    def __init__(self, server, proxy):
        self.client, self.proxy, self.key = create_client(server), proxy, uuid4().hex
        self.url = f"s3://{BUCKET}/{self.key}"

    def put_object(self, name, content=None, **script):
        body = json.dumps(script).encode() if content is None else content
        self.client.put_object(Bucket=BUCKET, Key=f"{self.key}/{name}", Body=body)

    def read_objects(self):
        items = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.key}/").get("Contents", [])
        keys = (item["Key"] for item in items)
        return {key.partition("/")[2]: self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}


@pytest.fixture
def prefix(gateway, start_server, monkeypatch, harness):
    gateway.start()
    proxy = start_server(KillingProxy(gateway))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    harness.environment["AWS_ENDPOINT_URL"] = proxy.url
    s3._get_filesystem.cache_clear()
    yield Prefix(gateway, proxy)
    s3._get_filesystem.cache_clear()


@pytest.fixture
def restart_after_outage(gateway, prefix, caplog):
    """Kills the gateway within the next megabyte of traffic, and restarts it once the product reports an outage."""

    def restart_gateway():
        prefix.proxy.has_killed.wait(240)
        while not stop_event.wait(0.05) and "retrying in" not in caplog.text:
            pass
        gateway.start()

    prefix.proxy.kill_after_bytes, stop_event = 1_000_000, threading.Event()
    (thread := threading.Thread(target=restart_gateway)).start()
    yield
    stop_event.set()
    prefix.proxy.has_killed.set()
    thread.join()


def test_prefix_is_grouped_like_directory(harness, prefix):
    names = ("b.SVS", "x/a #1?é+.ndpi", "m.mrxs", "m/Data0.dat", "m/photo.jpg", "v_1.jpg", ".hidden/a.svs", "notes.txt")
    for name in (*names, "earlier/.receipt.json", "earlier/overlay.jpg", "z.zarr/.zattrs", "z.zarr/0/0.png"):
        harness.write_slide(name, unique=name)
    (harness.inbox / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile=v_1.jpg\n")
    write_series(harness.inbox / "series", np.full((256, 256, 3), 200, np.uint8))
    for path in filter(Path.is_file, harness.inbox.rglob("*")):
        prefix.put_object(path.relative_to(harness.inbox), path.read_bytes())
    local, remote = (collect_slides([source], harness.output_directory) for source in (harness.inbox, prefix.url))
    assert sorted(slide.name for slide in remote) == sorted(slide.name for slide in local)
    assert len(remote) == 6
    for slide in local:
        with fetch_slide(f"{prefix.url}/{slide.path.relative_to(harness.inbox)}") as path:
            assert compute_slide_digest(path) == compute_slide_digest(slide.path)
        assert not path.exists()


def test_rerun_follows_etag_and_spool_is_bounded(harness, run_batch, prefix, monkeypatch):
    spool, spooled_counts, read_script = harness.output_directory / ".gpudcis/spool", [], fakes.read_script
    monkeypatch.setattr(
        fakes, "read_script", lambda path: spooled_counts.append(len(list(spool.iterdir()))) or read_script(path)
    )
    for index in range(6):
        prefix.put_object(f"day/{index}.svs", score=0.9)
    prefix.put_object("bad.svs", error="is truncated")
    assert run_batch(prefix.url, remote={"spool_slides": 2}).counts["ok"] == 6
    assert max(spooled_counts) == 2
    assert not spool.exists()
    assert harness.read_result("day/0.svs")["path"] == f"{prefix.url}/day/0.svs"
    assert harness.read_result("bad.svs")["error"] == f"{prefix.url}/bad.svs: is truncated"
    prefix.put_object("day/0.svs", score=0.1)
    assert run_batch(prefix.url).skipped_count == 6
    assert harness.read_result("day/0.svs")["score"] == 0.1
    assert len(harness.read_statuses()) == 8


@pytest.mark.parametrize("is_manifest_remote", [False, True])
def test_manifest_rows_name_objects(harness, run_batch, prefix, is_manifest_remote):
    prefix.put_object("a.svs")
    base = "" if is_manifest_remote else f"{prefix.url}/"
    (harness.inbox / "m.csv").write_text(f"slide,patient\n{base}a.svs,P1\n{base}late.svs,P2\n")
    prefix.put_object("m.csv", (harness.inbox / "m.csv").read_bytes())
    manifest = f"{prefix.url}/m.csv" if is_manifest_remote else harness.inbox / "m.csv"
    for expected in ("failed", "ok"):
        run_batch(manifest)
        assert {row["patient"]: row["status"] for row in harness.read_summary().values()} == {
            "P1": "ok",
            "P2": expected,
        }
        prefix.put_object("late.svs")


def test_object_replaced_after_listing_gets_new_result(harness, run_batch, prefix, monkeypatch):
    prefix.put_object("a.svs", score=0.1)
    slides = collect_slides([prefix.url], harness.output_directory)
    prefix.put_object("a.svs", score=0.9)
    with monkeypatch.context() as patch:
        patch.setattr("gpudcis.batch.runner.collect_slides", lambda *_: slides)
        run_batch(prefix.url)
    assert harness.read_result("a.svs")["score"] == 0.9
    assert run_batch(prefix.url).skipped_count == 1


def test_download_survives_server_kill(harness, run_batch, prefix, restart_after_outage, caplog):
    for name in "ab":
        prefix.put_object(f"{name}.svs", padding=LARGE_PADDING)
    assert run_batch(prefix.url).counts["ok"] == 2
    assert prefix.proxy.has_killed.is_set()
    assert "retrying in" in caplog.text
    assert len(harness.read_calls()) == 2


def test_publication_survives_server_kill_and_precedes_webhook(
    harness, run_batch, prefix, restart_after_outage, receiver
):
    harness.write_slide("a.svs")
    prefix.proxy.kill_after_bytes, published_at_webhook = 12_000, []
    receiver.get_status = lambda _: published_at_webhook.append(prefix.read_objects()) or 204
    run_batch(remote={"publish_url": prefix.url, "webhook_url": receiver.url})
    assert prefix.proxy.has_killed.is_set()
    expected = {f"a.svs/{path.name}": path.read_bytes() for path in (harness.output_directory / "a.svs").iterdir()}
    assert published_at_webhook == [expected]
    assert receiver.requests[0]["result_url"] == f"{prefix.url}/a.svs/result.json"


def test_publication_writes_record_last_and_keeps_other_slide(harness, run_batch, prefix, monkeypatch):
    upload_file, has_record = s3.S3Source.upload_file, []

    def record_upload(source, path, name, content_type):
        has_record.append("1.tif/result.json" in prefix.read_objects())
        upload_file(source, path, name, content_type)

    monkeypatch.setattr(s3.S3Source, "upload_file", record_upload)
    run_batch(harness.write_slide("1.tif", score=0.9), remote={"publish_url": prefix.url}, output={"formats": ["asap"]})
    harness.output_directory = harness.directory / "other"
    run_batch(harness.write_slide("1.tif", score=0.1), remote={"publish_url": prefix.url})
    assert has_record
    assert not any(has_record)
    objects = prefix.read_objects()
    scores = {
        name[:16]: json.loads(content)["score"] for name, content in objects.items() if name.endswith("/result.json")
    }
    assert scores == {"1.tif/result.jso": 0.1, "1.tif.superseded": 0.9}
    assert "1.tif/regions.asap.xml" not in objects


def test_watch_waits_for_server_and_applies_manifest(harness, prefix, gateway):
    prefix.put_object("a.svs")
    gateway.kill()
    harness.inbox = prefix.url
    harness.write_settings(remote={"poll_s": 0.2, "publish_url": f"{prefix.url}/results"})
    watcher = harness.start_command("watch")
    harness.wait_until(lambda: harness.read_events("outage"))
    gateway.start()
    prefix.put_object("m.csv", b"slide,patient\nday/b.svs,P2\n")
    prefix.put_object("day/b.svs")
    harness.wait_until(lambda: "results/day/b.svs/result.json" in prefix.read_objects(), interval_s=0.3)
    harness.wait_until(
        lambda: (
            {name: row["patient"] for name, row in harness.read_summary().items()} == {"a.svs": "", "day/b.svs": "P2"}
        )
    )
    watcher.terminate()
    assert watcher.wait(60) == 0
    assert len(harness.read_calls()) == 2
    assert PASSWORD not in harness.read_log()


def test_iterate_results_keeps_order_and_survives_crash(harness, prefix, monkeypatch):
    monkeypatch.setenv("FAKE_DETECTOR_CALLS", harness.environment["FAKE_DETECTOR_CALLS"])
    prefix.put_object("a.svs", score=0.3)
    sources = [
        f"{prefix.url}/a.svs",
        harness.write_slide("b.svs", fault="segfault", fault_count=1),
        f"{prefix.url}/c.svs",
    ]
    config = create_run_config(Settings(batch={"workers": 1}), detector_factory=fakes.FakeDetectorFactory())
    assert [(result.path.name, result.score) for result in iterate_results(sources, config)] == [
        ("a.svs", 0.3),
        ("b.svs", 0.7),
        ("c.svs", None),
    ]


@pytest.mark.parametrize(
    ("variable", "url", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", "s3://slides/a", "access denied"),
        ("AWS_ACCESS_KEY_ID", "s3://slides/a", "access denied"),
        ("UNUSED", "s3://no-such-bucket/a", "not found"),
        ("UNUSED", "s3://slides/empty", "no slides"),
        ("UNUSED", "s3://user:hunter2@slides/a", "credentials"),
    ],
)
def test_refusal_is_usage_error_without_credentials(run_batch, prefix, monkeypatch, variable, url, message):
    monkeypatch.setenv(variable, "hunter2")
    with pytest.raises(InputError, match=message) as raised:
        run_batch(url)
    assert "hunter2" not in str(raised.value)


def test_url_as_output_directory_is_usage_error(harness):
    harness.output_directory = "s3://results/day1"
    completed = harness.run_command("run")
    assert completed.returncode == 2
    assert "remote.publish_url" in completed.stderr
    assert not (harness.directory / "s3:").exists()


def test_detect_from_url_equals_local_result(prefix, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(draw_image(size_mm=0.35)[0]).save(path)
    prefix.put_object("a.png", path.read_bytes())
    detector, url = gpudcis.Detector(device="cpu"), f"{prefix.url}/a.png"
    remote, local = (detector.detect(source, mpp=0.5) for source in (url, path))
    assert (remote.status, remote.regions, remote.tissue_mm2) == ("ok", local.regions, local.tissue_mm2)
    assert gpudcis.load_result(remote.save(tmp_path / "saved")).url == url
    assert detector.detect(url).error.startswith(url) and detector.detect(f"{prefix.url}/b.png").status == "failed"
