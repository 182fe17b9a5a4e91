"""A preparation does only the work that is needed, in bounded memory."""

import json
import multiprocessing
import os
import signal
import sys

import pytest

from datamodules import DataError
from datamodules.readers import json_rows
from datamodules.text.chat import vocabulary
from datamodules.text.chat.tokens import ChatTokeniser
from tests.text.support import CHATML, chat, make_tokenizer, module, numbered_chats, shown


@pytest.fixture
def tokenised(monkeypatch):
    """The chunks of texts that are tokenised."""
    chunks, tokenise = [], ChatTokeniser.__call__

    def watched(self, chunk):
        chunks.append(chunk.texts)
        return tokenise(self, chunk)

    monkeypatch.setattr(ChatTokeniser, "__call__", watched)
    return chunks


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_preparation_does_only_the_rest_and_its_workers_free_the_lock(
    tmp_path, monkeypatch, tokenised
):
    lines = [json.dumps(row) for row in numbered_chats(120)]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(["broken", *lines, "[1", lines[0]]))
    monkeypatch.setattr(json_rows, "CHUNK_BYTES", 500)
    unbroken = module(path, cache_dir=tmp_path / "unbroken", num_workers=0)
    unbroken.prepare_data()
    total = len(tokenised)
    tokenised.clear()
    data = module(path, cache_dir=tmp_path / "cache", num_workers=2)

    def prepare_until_killed():
        tokenise = ChatTokeniser.__call__

        def fatal(self, chunk):
            if len(tokenised) >= 15:
                os.kill(os.getpid(), signal.SIGKILL)
            return tokenise(self, chunk)

        ChatTokeniser.__call__ = fatal
        data.prepare_data()

    victim = multiprocessing.get_context("fork").Process(target=prepare_until_killed)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert shown(data) == shown(unbroken) and list(data.report) == list(unbroken.report)
    assert 0 < len(tokenised) <= total - 10


def test_a_folder_that_gains_a_file_tokenises_only_that_and_keeps_one_entry(tmp_path, tokenised):
    folder, cache, rows = tmp_path / "logs", tmp_path / "cache", numbered_chats(12)
    folder.mkdir()
    for day, count in ((2, 5), (3, 4), (1, 3)):
        write(folder / f"{day}.jsonl", [rows.pop() | {f"day{day}": 1} for _ in range(count)])
        tokenised.clear()
        module(folder, cache_dir=cache).prepare_data()
        assert list(map(len, tokenised)) == [count]
    grown, fresh = (module(folder, cache_dir=c) for c in (cache, tmp_path / "fresh"))
    assert shown(grown) == shown(fresh) and grown.summary() == fresh.summary()
    assert len(list(cache.glob("chat-*/*/manifest.json"))) == 1


def test_a_huge_chat_is_tokenised_only_as_far_as_it_is_used(tokenised):
    reply = "it is four " * 100_000
    data = module([chat("q", reply)], max_length=64, max_lost=1)
    short = module([chat("q", reply[:2200])], max_length=64, max_lost=1)
    assert shown(data) == shown(short)
    assert len(tokenised[0][0]) < len(reply) / 4
    whole = len(data.tokenizer.encode(reply))
    assert data.parts["train"].data.table["cut_tokens"][0] == pytest.approx(whole, rel=0.01)
    with pytest.raises(DataError, match="Raise max_length"):
        module([chat("q", reply)], max_length=64).prepare_data()


def test_a_checkpoint_keeps_the_date_that_the_template_showed(tmp_path, monkeypatch):
    tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)

    def on(day, cache):
        monkeypatch.setattr(vocabulary, "today", lambda: f"2030-05-0{day}")
        return module(numbered_chats(3), tokenizer, cache_dir=tmp_path / cache)

    state = on(1, "first").state_dict()
    assert shown(on(2, "first"))[0].startswith("01 May 2030")
    resumed = on(2, "fresh")
    assert shown(resumed)[0].startswith("02 May 2030")
    resumed.load_state_dict(state)
    assert shown(resumed)[0].startswith("01 May 2030")
    assert resumed.state_dict() == state
