import os
import threading

import pytest

from gpudcis.batch.transfer import outage
from tests.batch.conftest import harness, run_batch  # noqa: F401 - fixtures
from tests.integration.servers import PASSWORD, USERNAME, WebhookReceiver


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch):
    """Give clients dummy credentials, and no way to find any address other than the one that a test sets."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ACCESS_KEY_ID": USERNAME,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GPUDCIS_DICOMWEB_USERNAME": USERNAME,
        "GPUDCIS_DICOMWEB_PASSWORD": PASSWORD,
        "GPUDCIS_WEBHOOK_SECRET": "whsec_dGVzdC1zZWNyZXQtdmFsdWU=",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(outage, "_MAX_BACKOFF_S", 0.1)


@pytest.fixture
def start_server():
    servers = []

    def start_server(server):
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def receiver(start_server):
    return start_server(WebhookReceiver())
