"""rclone's S3 server on 127.0.0.1, behind a proxy that delays each request and counts the bytes."""

import fcntl
import multiprocessing
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

KEY = "testing"
LATENCY_SECONDS = 0.03
_VERBS = (b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")


class Traffic:
    """What the server has sent. Forked processes share the counts."""

    def __init__(self):
        self.bytes, self.requests = multiprocessing.Value("q"), multiprocessing.Value("q")


def _add(counter, amount):
    with counter.get_lock():
        counter.value += amount


def _forward_requests(client, server, traffic):
    with suppress(OSError):
        while data := client.recv(1 << 16):
            if data.startswith(_VERBS):
                _add(traffic.requests, 1)
                time.sleep(LATENCY_SECONDS)
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def _forward_replies(client, server, traffic):
    """The bytes stay in the kernel, so that the proxy takes little from the cores."""
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, 1 << 19)
    with client, server, suppress(OSError):
        while size := os.splice(server.fileno(), inlet, 1 << 19):
            _add(traffic.bytes, size)
            while size:
                size -= os.splice(outlet, client.fileno(), size)
        client.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


def _proxy(listener, port, traffic):
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for forward in (_forward_requests, _forward_replies):
            threading.Thread(target=forward, args=(*ends, traffic), daemon=True).start()


@contextmanager
def serving(folder):
    """Each folder in `folder` is a bucket. The clients' variables point to it meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--config", ""]
    command += ["--auth-key", f"{KEY},{KEY}", "--etag-hash", "", "--buffer-size", "0", "-q"]
    listener, traffic = socket.create_server(("127.0.0.1", 0), backlog=256), Traffic()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    proxy = multiprocessing.get_context("fork").Process(
        target=_proxy, args=(listener, port, traffic), daemon=True
    )
    proxy.start()
    with listener, subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield traffic
        finally:
            server.terminate()
            proxy.terminate()
