import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

from gpudcis.errors import InputError
from gpudcis.reviews import ReviewStore
from gpudcis.server.app import create_app, open_listener
from tests.server.harness import TOKEN, build_slide_url, get_api_url

DECISION = {"kind": "decision", "rank": 1, "label": "benign"}


@pytest.fixture
def api_url(server):
    server.add_result("a.tif")
    return get_api_url(server.connect("ann"), "a.tif")


def test_patient_data_needs_a_session_or_the_token(server, api_url):
    client = server.connect()
    paths = ["/", "/reviews.csv", build_slide_url("a.tif")]
    paths += [f"{api_url}/{path}" for path in ("regions", "review", "tiles/overview/0/0/0", "report.html")]
    assert client.post("/login", json={"name": "ann", "token": TOKEN + "x"}).status_code == 401
    assert client.post("/login", json={"name": " ", "token": TOKEN}).status_code == 422
    for path in paths:
        assert client.get(path).status_code == 401
        assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        response = client.get(path, headers={"Authorization": f"Bearer {TOKEN}"})
        assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store")
    # A write needs an author, which only a session has.
    assert client.post(f"{api_url}/events", json=DECISION, headers={"Authorization": f"Bearer {TOKEN}"}).is_client_error
    assert client.get("/health").json() == {"status": "ok"}


def test_session_ends_on_sign_out_and_cannot_be_edited(server):
    client = server.connect("ann")
    ((name, value),) = client.cookies.items()
    edited = "ImJvIg." + value.partition(".")[2]  # the name "bo", with the signature of "ann"
    assert server.connect().get("/", headers={"Cookie": f"{name}={edited}"}).status_code == 401
    client.post("/logout")
    assert client.get("/").status_code == 401


def test_foreign_hosts_and_cross_site_writes_are_refused(server, api_url):
    client = server.connect("ann")
    hosts = ("other.example", "localhost.other.example", "[", "localhost:1", "Review.Example")
    assert [client.get("/health", headers={"Host": host}).status_code for host in hosts] == [400, 400, 400, 200, 200]
    for headers in ({"Origin": "http://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert client.post(f"{api_url}/events", json=DECISION, headers=headers).status_code == 403
    assert ReviewStore(server.output_directory).read_revisions() == {}
    assert client.post(f"{api_url}/events", json=DECISION, headers={"Origin": server.url}).status_code == 200


def test_nothing_outside_the_results_is_served(server, api_url):
    client, private_file = server.connect("ann"), server.directory / "private.txt"
    private_file.write_text("private")
    (report := server.output_directory / "a.tif/report.html").unlink()
    report.symlink_to(private_file)
    for path in (f"{api_url}/report.html", f"{api_url}/tiles/label/0/0/0", "/static/%2e%2e/app.py", "/reviews.sqlite"):
        assert client.get(path).is_client_error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rank": 0}, "no region 0"),
        ({"label": "tumour"}, "label"),
        ({"rank": None}, "cannot have 0"),
        ({"rank": None, "points": [[0, 0], [5, 5], [9, 9]]}, "encloses no part"),
        ({"rank": None, "points": [[-9, -9], [-1, -9], [-1, -1]]}, "encloses no part"),
        ({"kind": "comment", "label": None, "text": "x" * 4001}, "4000"),
    ],
)
def test_invalid_event_is_refused_with_its_cause(server, api_url, changes, cause):
    response = server.connect("ann").post(f"{api_url}/events", json=DECISION | changes)
    assert response.is_client_error
    assert cause in response.json()["detail"]
    assert ReviewStore(server.output_directory).read_revisions() == {}


def test_invalid_arguments_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        create_app(tmp_path / "absent", TOKEN)
    with pytest.raises(InputError, match="minimum 16"):
        create_app(tmp_path, "short")
    with open_listener("127.0.0.1", 0) as listener, pytest.raises(InputError, match="--port"):
        open_listener(*listener.getsockname())


def test_command_prints_a_loopback_url_and_a_decision_survives_sigkill(server, api_url):
    command = [sys.executable, "-m", "gpudcis", "serve", server.output_directory, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GPUDCIS_TOKEN": ""}
    ) as process:
        try:
            url, token = re.search(r"(http://127\.0\.0\.1:\d+)/login#token=(\S+)", process.stdout.readline()).groups()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                client.post("/login", json={"name": "ann", "token": token}).raise_for_status()
                client.post(f"{api_url}/events", json=DECISION).raise_for_status()
        finally:
            process.send_signal(signal.SIGKILL)
    (decision,) = server.connect("bo").get(f"{api_url}/review").json()["decisions"]
    assert (decision["label"], decision["author"]) == ("benign", "ann")
