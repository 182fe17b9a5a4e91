import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from datamodules import CIFAR10DataModule, DataError
from datamodules.images import cifar_kind
from datamodules.sources import download
from tests.test_cifar10 import IMAGES, LABELS, WRITERS


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Points the download at two local mirrors, each with a list of answers to give in turn."""
    WRITERS["python.tar.gz"](tmp_path, IMAGES, LABELS)
    content, answers = (tmp_path / "cifar-10.tar.gz").read_bytes(), {"/a": [], "/b": []}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers[self.path].pop(0) if answers[self.path] else "503"
            body = b"<html>Please log in</html>" if answer == "html" else content
            self.send_response(503 if answer == "503" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"half": body[: len(body) // 2], "503": b""}.get(answer, body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in answers]
        md5 = hashlib.md5(content).hexdigest()
        monkeypatch.setattr(cifar_kind, "MIRRORS", [download.Remote(url, md5) for url in urls])
        yield answers
        server.shutdown()


@pytest.mark.parametrize("fault", ["503", "html", "half"])
def test_the_next_mirror_makes_a_bad_answer_good(tmp_path, mirrors, fault):
    mirrors["/a"].append(fault)
    mirrors["/b"].append("whole")
    assert CIFAR10DataModule(tmp_path / "new").report.counts["test"] == 10
    assert not mirrors["/b"]


def test_failure_leaves_no_broken_file_and_says_where_to_put_a_copy(tmp_path, mirrors):
    mirrors["/a"] += ["half"]
    with pytest.raises(DataError, match=f"(?s)copy of cifar-10-python.tar.gz in {tmp_path}.*503"):
        CIFAR10DataModule(tmp_path / "new").prepare_data()
    assert not [path for path in (tmp_path / "new").iterdir() if path.suffix != ".lock"]
