"""Servers on localhost: a real S3 server, and web servers that count bytes and can misbehave."""

import atexit
import contextlib
import dataclasses
import email.utils
import http.client
import http.server
import io
import json
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

from tests.support import python_environment

KEY, SECRET = "dummy-access-key", "dummy/secret+key"
BUCKET = "models"
# With these, no client looks for credentials anywhere else, or asks a metadata server for some.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would make gRPC calls of its own.
}
_CLAIMS = contextlib.ExitStack()
atexit.register(_CLAIMS.close)


def free_ports(count):
    """Ports that stay free until a server takes them, however slowly it starts.

    They lie below those that the system gives to clients. A UDP socket claims each one against
    other test processes, for as long as this one lives.
    """
    ports = []
    while len(ports) < count:
        address = ("127.0.0.1", 20_000 + secrets.randbelow(12_000))
        claim = _CLAIMS.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        with contextlib.suppress(OSError):
            claim.bind(address)
            socket.create_server(address).close()
            ports.append(address[1])
    return ports


def run_two_hosts(module, folder, *arguments):
    """What each of two processes of two devices prints. They get an address and an index first."""
    [port], hosts = free_ports(1), []
    with contextlib.ExitStack() as stack:
        for index in (0, 1):
            command = [sys.executable, "-m", module, f"127.0.0.1:{port}", index, *arguments]
            host = subprocess.Popen(
                list(map(str, command)),
                env=python_environment(2, JAX_PLATFORMS="cpu"),
                stdout=stack.enter_context((folder / f"{index}.out").open("w")),
                stderr=stack.enter_context((folder / f"{index}.log").open("w")),
            )
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        codes = [host.wait(timeout=600) for host in hosts]
    assert codes == [0, 0], "\n".join((folder / f"{n}.log").read_text()[-3000:] for n in (0, 1))
    return [(folder / f"{index}.out").read_text() for index in (0, 1)]


def s3_options(port, **changes):
    endpoint = f"http://127.0.0.1:{port}"
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, **changes}


def connect(port):
    socket.create_connection(("127.0.0.1", port)).close()


@contextlib.contextmanager
def running(command, is_ready, folder):
    """A server's process, from when `is_ready` stops raising `OSError`."""
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        # This ends the server when its input closes: after the block, or if this process is killed.
        subprocess.Popen(["sh", "-c", f"read _; kill -9 {server.pid}"], stdin=subprocess.PIPE),
    ):
        deadline = time.monotonic() + 300
        while True:
            is_starting = server.poll() is None and time.monotonic() < deadline
            assert is_starting, (folder / "log").read_text()[-2000:]
            with contextlib.suppress(OSError):
                is_ready()
                break
            time.sleep(0.1)
        yield


@contextlib.contextmanager
def seaweedfs(folder):
    """The port of an S3 server that has one empty bucket. `ENVIRONMENT` must be set."""
    import s3fs

    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    anyone = {"name": "anonymous", "actions": ["Read"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")  # Quicker than 7.
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=100"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    client = s3fs.S3FileSystem(**s3_options(ports["s3.port"]))

    def make_bucket():  # It listens before it has read its credentials, or has a volume.
        connect(ports["s3.port"])
        client.makedirs(BUCKET, exist_ok=True)
        client.pipe_file(f"{BUCKET}/ready", bytes(10_000))

    with running(command, make_bucket, folder):
        yield ports["s3.port"]


@dataclasses.dataclass
class Traffic:
    """What a server has done, and how it is to misbehave."""

    port: int = 0
    sent: int = 0
    requests: list = dataclasses.field(default_factory=list)
    delay: float = 0
    ignores_ranges: bool = False
    longest_reply: float = float("inf")  # It hangs up after this many bytes of a body.
    # Called with each request. It may return a status, which is then the whole answer.
    before: object = lambda request: None
    # The same, once the relayed server has carried the request out.
    after: object = lambda request: None
    version_header: str = "ETag"  # By which a web server tells that a file has changed.
    lock: object = dataclasses.field(default_factory=threading.Lock)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self):
        traffic = self.server.traffic
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        traffic.requests.append((self.command, self.path))
        time.sleep(traffic.delay)
        if traffic.ignores_ranges:
            del self.headers["Range"]
        if status := traffic.before(self):
            self.reply(status, {"Content-Length": 0}, None)
        else:
            self.server.respond(self, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def reply(self, status, headers, stream):
        traffic = self.server.traffic
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        size = 0 if self.command == "HEAD" else int(headers["Content-Length"])
        left = min(size, traffic.longest_reply)
        self.close_connection = left < size
        while left and (block := stream.read(min(left, 1 << 20))):
            with traffic.lock:
                traffic.sent += len(block)
            self.wfile.write(block)
            left -= len(block)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(respond):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.traffic = respond, Traffic(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.traffic
        finally:
            server.shutdown()


def relay(port):
    """Passes each request on to the server at `port`."""

    def respond(request, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            upstream.request(request.command, request.path, body, dict(request.headers))
            with upstream.getresponse() as response:
                if status := request.server.traffic.after(request):
                    return request.reply(status, {"Content-Length": 0}, None)
                headers, stream = dict(response.headers), response
                if "Content-Length" not in headers:
                    stream = io.BytesIO(response.read())
                    headers.pop("Transfer-Encoding", None)
                    headers["Content-Length"] = len(stream.getvalue())
                request.reply(response.status, headers, stream)

    return serving(respond)


def web_server(folder):
    """Serves the files in `folder`, by ranges too."""

    def respond(request, body):
        path = folder / urllib.parse.unquote(urllib.parse.urlsplit(request.path).path[1:])
        if not path.is_file():
            return request.reply(404, {"Content-Length": 0}, None)
        with path.open("rb") as file:
            status, name = path.stat(), request.server.traffic.version_header
            versions = {
                "ETag": f'"{status.st_ino}-{status.st_mtime_ns}"',
                "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
            }
            send_file(request, file, status.st_size, {name: versions[name]} if name else {})

    return serving(respond)


def send_file(request, file, size, headers):
    """All of it, or the range that is asked for."""
    if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return request.reply(200, {**headers, "Content-Length": size}, file)
    start, stop = file.seek(int(asked[1])), min(int(asked[2]) + 1, size)
    if start >= size:
        return request.reply(416, {"Content-Length": 0}, None)
    headers = {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"}
    request.reply(206, {**headers, "Content-Length": stop - start}, file)
