"""An S3 server on 127.0.0.1 that counts what it serves, and fails when it is told to.

Tests get it through the `s3` fixture, which gives each a bucket of its own:

    url = s3.upload(folder)
    s3.fail("503", times=2)
    ImageFolderDataModule(url, storage_options=s3.options)
"""

import asyncio
import itertools
import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

KEY, SECRET, REFUSED_KEY = "testing", "canary-secret-4f1d", "refused"
_ERRORS = {
    "403": ("403 Forbidden", "AccessDenied"),
    "500": ("500 Internal Server Error", "InternalError"),
    "503": ("503 Service Unavailable", "SlowDown"),
}


@dataclass
class Request:
    """`path` is "/bucket/key", and `size` counts the bytes of the reply's body."""

    method: str
    path: str
    query: str
    size: int = 0


@dataclass
class _Fault:
    kind: str
    times: float
    after: int
    path: str
    method: str


class S3Server:
    """moto behind a wrapper. It is a plain web server too: see `web_url`.

    Attributes:
        options: The `storage_options` that reach it.
        requests: All since the last `reset`.
        latency: Seconds added to each request, for benchmarks.
        before_request: If set, it is called with each `Request` before that is served.
    """

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._numbers = itertools.count()
        self.reset()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.new_bucket()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        """Forgets the counts and the faults."""
        self.requests, self._faults, self.latency, self.before_request = [], [], 0.0, None
        self.extra_headers = []

    def fail(self, kind, times=1, *, after=0, path="", method=""):
        """Makes requests fail.

        Args:
            kind: "403", "500", "503", "cut" (half a body) or "down" (no reply at all).
            times: How many fail. `math.inf` lasts until `reset`.
            after: So many are served first.
            path: Only requests whose path holds this text count.
            method: Only such requests count, as in "GET".
        """
        assert kind in (*_ERRORS, "cut", "down")
        self._faults.append(_Fault(kind, times, after, path, "GET" if kind == "cut" else method))

    @property
    def faults_left(self):
        return sum(fault.times for fault in self._faults)

    @property
    def bytes_sent(self):
        return sum(request.size for request in self.requests)

    # These reach the objects directly, so they are quick, never fail and are not counted.

    def new_bucket(self):
        """Makes an empty bucket the current one, and returns its URL."""
        self.bucket = f"bucket-{next(self._numbers)}"
        self._backend.create_bucket(self.bucket, "us-east-1")
        return self.url()

    def url(self, key=""):
        return f"s3://{self.bucket}/{key}".rstrip("/")

    def web_url(self, key):
        return f"{self.endpoint}/{self.bucket}/{key}"

    def put(self, key, data):
        from moto.s3.models import get_canned_acl

        self._backend.put_object(self.bucket, key, data).set_acl(get_canned_acl("public-read"))
        return self.url(key)

    def get(self, key):
        return self._backend.get_object(self.bucket, key).value

    def delete(self, key):
        self._backend.delete_object(self.bucket, key)

    def keys(self):
        return sorted(self._backend.get_bucket(self.bucket).keys)

    def upload(self, path, key=None):
        """Copies a file or a folder, by default under its own name, and returns its URL."""
        path = Path(path)
        key = key or path.name
        if path.is_file():
            return self.put(key, path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put(f"{key}/{file.relative_to(path).as_posix()}", file.read_bytes())
        return self.url(key)

    @property
    def _backend(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def _fault_for(self, request):
        with self._lock:
            for fault in self._faults:
                if fault.times and fault.path in request.path and fault.method in request.method:
                    if not fault.after:
                        fault.times -= 1
                        return fault.kind
                    fault.after -= 1
        return None

    def _serve(self, environ, start_response):
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"])
        self.requests.append(request)
        if self.before_request:
            self.before_request(request)
        if self.latency:
            time.sleep(self.latency)
        signer = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2]
        fault = "403" if signer.startswith(REFUSED_KEY) else self._fault_for(request)
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            body = f"<Error><Code>{code}</Code><Message>{status}</Message></Error>".encode()
            start_response(status, [("Content-Length", str(len(body)))])
            yield b"" if request.method == "HEAD" else body
            return

        def start_with_extras(status, headers):
            return start_response(status, [*headers, *self.extra_headers])

        if fault != "down":
            body = b"".join(self._moto(environ, start_with_extras))
            request.size = len(body) // 2 if fault else len(body)
            yield body[: request.size]
        if fault:
            with suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionAbortedError


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with a new bucket. Clients find it by themselves, and retry without waiting."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    sleep = asyncio.sleep

    def sleep_unless_retrying(delay, result=None):
        return sleep(0 if threading.current_thread().name == "fsspecIO" else delay, result)

    monkeypatch.setattr(asyncio, "sleep", sleep_unless_retrying)
    monkeypatch.setattr("datamodules.common.remote.FIRST_WAIT_SECONDS", 0)
    s3_server.new_bucket()
    s3_server.reset()
    yield s3_server
    s3_server.reset()
