"""Real servers on loopback, and a proxy that kills one in the middle of a transfer."""

import json
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"
USERNAME, PASSWORD = "test-access-key", "test-secret-value"


def allocate_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class ServerProcess:
    """Runs `command` in `directory`. It is ready when `check_ready` raises no exception."""

    def __init__(self, command, directory, port, check_ready):
        self.command, self.directory, self.port, self.check_ready = command, directory, port, check_ready
        self.url, self.process = f"http://{HOST}:{port}", None

    def start(self):
        if self.process:
            return None
        with (self.directory / "server.log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.directory, stdout=log, stderr=log)
        deadline = time.monotonic() + 180
        while True:
            with suppress(Exception):
                return self.check_ready(self)
            is_starting = self.process.poll() is None and time.monotonic() < deadline
            assert is_starting, (self.directory / "server.log").read_text()[-3000:]
            time.sleep(0.2)

    def kill(self):
        if process := self.process:
            process.kill()
            process.wait()
            self.process = None


def create_seaweedfs(executable, directory, check_ready):
    """Return the storage process and its S3 gateway, which restarts quickly."""
    ports = iter(allocate_ports(8))
    options = {f"{part}.port{kind}": next(ports) for part in ("master", "volume", "filer") for kind in ("", ".grpc")}
    filer_port, gateway_port = options["filer.port"], next(ports)
    storage_command = [
        *(executable, "server", "-filer", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=10MiB", "-filer.localSocket=f.sock"),
        *(f"-{name}={port}" for name, port in options.items()),
    ]
    credentials = [{"accessKey": USERNAME, "secretKey": PASSWORD}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    gateway_command = [
        *(executable, "s3", "-config=s3.json", f"-ip.bind={HOST}", f"-port={gateway_port}", "-port.iceberg=0"),
        *(
            f"-port.grpc={next(ports)}",
            "-localSocket=s.sock",
            f"-filer={HOST}:{filer_port}.{options['filer.port.grpc']}",
        ),
    ]
    storage = ServerProcess(
        storage_command, directory, filer_port, lambda _: socket.create_connection((HOST, filer_port)).close()
    )
    return storage, ServerProcess(gateway_command, directory, gateway_port, check_ready)


def create_orthanc(executable, plugin, directory, check_ready):
    (port,) = allocate_ports(1)
    settings = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {USERNAME: PASSWORD},
        "StorageDirectory": str(directory / "storage"),
        "IndexDirectory": str(directory / "storage"),
        "Plugins": [str(plugin)],
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    }
    (directory / "orthanc.json").write_text(json.dumps(settings))
    return ServerProcess([executable, "orthanc.json"], directory, port, check_ready)


class KillingProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to `server`, and kills it once `kill_after_bytes` have passed in either direction."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__((HOST, 0), _ProxyHandler)
        self.target, self.url = server, f"http://{HOST}:{self.server_address[1]}"
        self.kill_after_bytes, self.has_killed = None, threading.Event()
        self.lock = threading.Lock()

    def forward_bytes(self, source, destination):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                with self.lock:
                    if self.kill_after_bytes is not None:
                        self.kill_after_bytes -= len(chunk)
                        if self.kill_after_bytes < 0:
                            self.kill_after_bytes = None
                            self.target.kill()
                            self.has_killed.set()
                            break
                destination.sendall(chunk)
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection((HOST, self.server.target.port)) as upstream:
            threading.Thread(target=self.server.forward_bytes, args=(self.request, upstream), daemon=True).start()
            self.server.forward_bytes(upstream, self.request)


class WebhookReceiver(ThreadingHTTPServer):
    """Records each request, and answers with the status from `get_status(payload)`; None drops the connection."""

    def __init__(self):
        super().__init__((HOST, 0), _WebhookHandler)
        self.url = f"http://{HOST}:{self.server_address[1]}/hooks/secret-path"
        self.requests, self.get_status = [], lambda _: 204


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.get_status(json.loads(body))
        self.server.requests.append({"headers": dict(self.headers), "body": body, "status": status, **json.loads(body)})
        if status:
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
