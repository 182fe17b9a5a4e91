"""ChatSFTDataModule: cleaning, cutting, splitting, mixing and batches."""

import json
from collections import Counter

import pytest
import torch

from augment import ReplaceSynonyms
from datamodules import ChatSFTDataModule, DataError
from datamodules.loading import run
from datamodules.readers import json_rows
from tests.text.chat.templates.vendor_chats import TEMPLATES
from tests.text.support import (
    chat,
    make_tokenizer,
    module,
    numbered_chats,
    sequences,
    shown,
    tiny_model,
    trained,
    usual_tokenizer,
)


def write(path, rows):
    path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return path


def texts_of(loader):
    return [usual_tokenizer().decode(ids) for batch in loader for ids, _ in sequences(batch)]


def test_bad_rows_are_dropped_and_named_by_file_and_line(tmp_path):
    good = numbered_chats(9)
    bad = [
        '{"messages": [',
        chat("alone"),
        chat("a", " \n"),
        good[0],
        {"other": 1},
        chat("\ud83d", "b"),
    ]
    path = write(tmp_path / "a.jsonl", [good[0], "", *bad, *good[1:]])
    data = module(path)
    kinds = ["malformed", "no reply", "empty reply", "duplicate", "unknown columns", "malformed"]
    expected = {f"{path}:{line}": kind for line, kind in enumerate(kinds, 3)}
    assert {issue.item: issue.issue for issue in data.report.dropped} == expected
    assert shown(data) == shown(module(good))
    assert str(module(path).report) == str(data.report), "a warm start reports the same"
    assert module(path, clean=False).report.counts == {"train": 11}
    assert module(path, exclude=[f"{path}:1"]).report.counts == {"train": 8}


@pytest.mark.parametrize(
    ("row", "shows"),
    [
        ({"foo": "x1", "bar": "y"}, "'foo', 'bar'.*columns="),
        ([{"role": "narrator", "content": "x1"}], "'narrator'.*roles="),
    ],
)
def test_unknown_columns_and_roles_are_named_with_their_argument(tmp_path, row, shows):
    sources = [
        write(tmp_path / "a.jsonl", numbered_chats(9)),
        write(tmp_path / "b.jsonl", [row] * 2),
    ]
    with pytest.raises(DataError, match=f"b.jsonl:1 .*{shows}"):
        module(sources).prepare_data()


def test_losing_most_rows_is_an_error_with_a_remedy():
    with pytest.raises(DataError, match="duplicate.*clean=False"):
        module([chat("a", "b")] * 5).prepare_data()


def test_wrong_arguments_are_named_at_construction(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing.jsonl"):
        module(tmp_path / "nothing.jsonl")
    for name, value in {
        "train_on": "user",
        "max_length": 0,
        "weights": [1, 2],
        "augment": [str],
    }.items():
        with pytest.raises(DataError, match=name):
            module(numbered_chats(1), **{name: value})


def test_an_empty_file_is_an_error(tmp_path):
    with pytest.raises(DataError, match="a.jsonl is empty"):
        module(write(tmp_path / "a.jsonl", [])).prepare_data()


class TestMaxLength:
    ROWS = [
        chat("a", "two" + " two" * 20),
        chat("b" + " four" * 60, "it"),
        chat("c", "it" + " is" * 60),
        chat("d", "it" + " is" * 20),
    ]

    def test_a_cut_reply_keeps_its_loss_and_gains_no_stop(self):
        data = module(self.ROWS, max_length=48)
        assert [spans[0].endswith("<|im_end|>") for spans in trained(data)] == [True, False, True]
        assert {(i.item, i.issue, i.action) for i in data.report if i.action != "flagged"} == {
            ("train/1", "too long", "dropped"),
            ("train/2", "truncated", "cut"),
        }
        whole, kept = (
            sum((b["labels"] != -100).sum() for b in d.train_dataloader())
            for d in (module(self.ROWS), data)
        )
        assert f"{1 - kept / whole:.1%} cut by max_length" in str(data.report)

    def test_losing_most_reply_tokens_is_an_error_unless_accepted(self):
        with pytest.raises(DataError, match="Raise max_length.*max_lost=1"):
            module(self.ROWS, max_length=48, overlong="drop").prepare_data()
        assert len(shown(module(self.ROWS, max_length=48, overlong="drop", max_lost=1))) == 2

    def test_reasoning_that_the_template_removes_counts_as_lost(self):
        row = {"question": "a", "answer": "b", "reasoning": "two plus two " * 9}
        with pytest.raises(DataError, match="removed by the template"):
            module([row]).prepare_data()


def test_chats_that_open_alike_stay_on_one_side_unless_the_opening_is_very_common():
    rows = [chat(f"question {i // 4}", f"reply {i}") for i in range(200)]
    rows += [chat("hello", f"reply {i}") for i in range(200)]
    data = module(rows, val_split=0.2)
    train, val = (
        {text.partition("<|im_end|>")[0] for text in shown(data, s)} for s in ("train", "val")
    )
    assert train & val == {"<|im_start|>user\nhello"}
    assert 76 <= data.report.counts["val"] <= 84


def test_own_validation_and_test_data_are_used_and_overlap_is_flagged():
    rows = numbered_chats(12)
    options = {"val": rows[7:10], "test": rows[10:], "val_split": None}
    data = module(rows[:8], **options)
    assert data.report.counts == {"train": 8, "val": 3, "test": 2}
    assert [issue.item for issue in data.report.flagged if issue.issue == "overlap"] == ["train/7"]
    assert module(rows[:8], drop=["overlap"], **options).report.counts["train"] == 7


@pytest.mark.parametrize("packing", [False, True])
def test_sources_are_mixed_by_weight(tmp_path, packing):
    sources = [
        write(tmp_path / f"{w}.jsonl", numbered_chats(n, w))
        for w, n in (("many", 360), ("few", 40))
    ]
    data = module(sources, weights=[1, 1], packing=packing, max_length=128, shuffle=True)
    counts = Counter("few" in text for text in texts_of(data.train_dataloader()))
    assert counts[True] == 200 and counts[False] == pytest.approx(200, abs=15 * packing)


def test_variants_reword_training_prompts_and_nothing_else():
    rows = [chat(f"a big house {i}", f"a big reply {i}") for i in range(30)]
    options = {"val_split": 0.2, "variants": 2}
    plain = module(rows, **options)
    data = module(rows, augment=[ReplaceSynonyms({"big": ["large"]})], **options)
    assert shown(data, "val") == shown(plain, "val")
    reworded = [text.replace("big house", "large house") for text in shown(plain)]
    assert sorted(shown(data)) == sorted(shown(plain) + reworded)


def test_padded_steps_are_drawn_at_random_and_sorted_only_within():
    def steps(accumulate, batch_size):
        data = module(
            numbered_chats(64), shuffle=True, accumulate=accumulate, batch_size=batch_size
        )
        lengths = torch.cat([b["attention_mask"].sum(1) for b in data.train_dataloader()])
        return lengths.view(4, 16)

    assert steps(4, 4).equal(steps(4, 4).sort(descending=True).values)
    assert steps(4, 4).equal(steps(1, 16).sort(descending=True).values)
    assert (steps(4, 4)[1:, 0] > steps(4, 4)[:-1, -1]).all()


def test_packed_epochs_hold_every_chat_whole_in_as_many_rows():
    rows = numbered_chats(80)
    loader = module(
        rows, packing=True, max_length=128, batch_size=3, shuffle=True
    ).train_dataloader()
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader)
    assert texts_of(first) != texts_of(second)
    assert sorted(texts_of(first)) == sorted(texts_of(module(rows).train_dataloader()))
    assert max(batch["input_ids"].shape[1] for batch in first) <= 128


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_logits_equal_separate_ones_in_an_unchanged_model(kind):
    model = tiny_model(kind).eval()
    batch = next(iter(module(numbered_chats(9), packing=True, max_length=128).train_dataloader()))
    packed = model(**batch).logits[0]
    pieces = [
        ids
        for ids, _ in sequences(
            {key: batch[key][:1] for key in ("input_ids", "labels", "position_ids")}
        )
    ]
    separate = torch.cat([model(input_ids=ids[None]).logits[0] for ids in pieces])
    assert len(pieces) > 1
    torch.testing.assert_close(packed[: len(separate)], separate, atol=1e-4, rtol=0)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_accumulated_window_has_the_gradient_of_one_large_batch(
    monkeypatch, packing, world_size
):
    model, accumulate = tiny_model(), 4

    def gradient(losses):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(sum(losses), model.parameters())]
        )

    data = module(
        numbered_chats(27),
        packing=packing,
        max_length=80,
        batch_size=2,
        shuffle=True,
        accumulate=accumulate,
    )
    ranks = []
    for rank in range(world_size):
        monkeypatch.setattr(run, "distributed_ranks", lambda rank=rank: (rank, world_size))
        ranks.append(list(data.train_dataloader()))
    assert len(ranks[0]) % accumulate, "the last window is short"
    for start in range(0, len(ranks[0]), accumulate):
        window = [batch for batches in ranks for batch in batches[start : start + accumulate]]
        found = gradient(model(**batch).loss / accumulate / world_size for batch in window)
        ids, labels = zip(*(pair for batch in window for pair in sequences(batch)), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        large = model(input_ids=pad(ids, True), labels=pad(labels, True, -100))
        expected = gradient([large.loss])
        assert (found - expected).norm() < 1e-5 * expected.norm()


def test_ids_beyond_65535_do_not_wrap():
    tokenizer = make_tokenizer()
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = rules["model"]["vocab"]
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), 119_547)}
    backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(rules))
    large = type(tokenizer)(tokenizer_object=backend, chat_template=tokenizer.chat_template)
    ids = next(iter(module([chat("a", "b")], large).train_dataloader()))["input_ids"][0].tolist()
    assert ids == large.apply_chat_template(chat("a", "b")["messages"])["input_ids"]
    assert max(ids) >= 119_547


def test_worker_processes_prepare_the_same_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "CHUNK_BYTES", 500)
    path = write(tmp_path / "a.jsonl", [*numbered_chats(60), "broken", chat("<|im_end|>", "b")])
    alone, shared = (module(path, num_workers=n, cache_dir=tmp_path / str(n)) for n in (0, 2))
    assert shown(shared) == shown(alone) and list(shared.report) == list(alone.report)
    write(path, [*numbered_chats(60), [{"role": "narrator", "content": "x"}]])
    with pytest.raises(DataError, match="a.jsonl:61 .*narrator"):
        module(path, num_workers=2).prepare_data()


def test_the_preview_colours_loss_tokens_and_keeps_escapes_as_text(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = module([chat("\x1b[2Jhello", "there")]).preview()
    assert "\\x1b[2Jhello" in text and "assistant\n\x1b[1;32mthere<|im_end|>\x1b[0m" in text


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
def test_real_files_give_the_ids_of_apply_chat_template(real_data):
    tokenizer = make_tokenizer(TEMPLATES["qwen3"])
    for path in sorted((real_data / "chat").glob("*.jsonl")):
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:25]]
        data = ChatSFTDataModule(rows, tokenizer, max_length=2**16, val_split=0)
        part = data.parts["train"]
        assert len(part.rows) == len(rows), path.name
        for number, row in enumerate(rows):
            messages = row.get("messages") or chat(row["question"], row["answer"])["messages"]
            ids = part.data.read(part.rows.array()[[number]])[0]
            assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_a_small_packed_validation_set_still_gives_every_rank_a_row(monkeypatch):
    rows, seen = numbered_chats(9), []
    for rank in range(3):
        monkeypatch.setattr(run, "distributed_ranks", lambda rank=rank: (rank, 3))
        seen.append(
            texts_of(module([rows[:2], rows[2:4]], val=rows[4:], packing=True).val_dataloader())
        )
    assert all(seen) and len({text for texts in seen for text in texts}) == 5


def test_a_mistyped_column_is_refused_though_a_usual_one_could_stand_in():
    rows = [{"prompt": "a", "completion": "draft", "edited": "final"}]
    with pytest.raises(DataError, match="'editted'.*no row has"):
        shown(module(rows, columns={"completion": "editted"}))
    mixed = module([[chat("b", "c")], rows], columns={"completion": "edited"})
    assert trained(mixed) == [["c<|im_end|>"], ["final<|im_end|>"]]


def test_a_json_file_with_two_lists_of_rows_loses_neither_silently(tmp_path):
    rows = numbered_chats(4)
    path = write(tmp_path / "a.json", [{"train": rows[:2], "test": rows[2:]}])
    with pytest.raises(DataError, match="under 'train', and more under 'test'"):
        shown(module(path))


@pytest.mark.parametrize(
    "name", ["columns", "roles", "weights", "chat_template", "chat_template_kwargs"]
)
def test_an_argument_of_the_wrong_type_is_named(name):
    with pytest.raises(DataError, match=name):
        shown(module([chat("a", "b")], **{name: 3}))
