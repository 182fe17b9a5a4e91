"""A preparation that is killed goes on from where it stopped."""

import json
import multiprocessing
import os
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.cache.journal import Journal
from datamodules.sources import json_files
from datamodules.text.chat.writer import ChatWriter
from tests.text.support import module, numbered_chats, shown


@given(st.lists(st.binary(max_size=5), max_size=6), st.binary(max_size=5))
def test_a_journal_reopens_at_its_last_commit(tmp_path_factory, committed, uncommitted):
    folder = tmp_path_factory.mktemp("draft")
    killed = Journal(folder)
    for count, piece in enumerate(committed, 1):
        killed.append("a", piece)
        killed.state["count"] = count
        killed.commit()
    for name in "ab":
        killed.append(name, uncommitted)
        killed._files[name].close()
    with Journal(folder) as journal:
        assert journal.done == journal.state.get("count", 0) == len(committed)
        journal.append("a", b"!")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        "a": b"".join(committed) + b"!"
    }


def test_a_journal_whose_files_were_cut_starts_afresh(tmp_path):
    killed = Journal(tmp_path)
    killed.append("a", b"abc")
    killed.commit()
    os.truncate(tmp_path / "a", 1)
    assert Journal(tmp_path).done == 0 and not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_preparation_does_only_the_rest_and_its_workers_free_the_lock(
    tmp_path, monkeypatch
):
    lines = [json.dumps(row) for row in numbered_chats(90)]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(["broken", *lines, "[1", lines[0]]))
    monkeypatch.setattr(json_files, "CHUNK_BYTES", 500)
    written, write, fatal = [], ChatWriter.write, None

    def counted(*arguments):
        write(*arguments)
        written.append(1)
        if len(written) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(ChatWriter, "write", counted)
    unbroken = module(path, cache_dir=tmp_path / "unbroken", num_workers=0)
    unbroken.prepare_data()
    total, fatal = len(written), 7
    written.clear()
    data = module(path, cache_dir=tmp_path / "cache", num_workers=2)
    victim = multiprocessing.get_context("fork").Process(target=data.prepare_data)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    fatal = None
    assert shown(data) == shown(unbroken) and list(data.report) == list(unbroken.report)
    assert len(written) == total - 7
