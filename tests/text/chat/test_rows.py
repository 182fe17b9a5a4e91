"""Nothing in a row that bears on what is learnt is misread or passed over."""

import json

import pytest

from datamodules import DataError
from tests.text.chat.formats.exports import CALL, TOOL, say, text
from tests.text.support import (
    CHATML,
    WITH_TOOLS,
    chat,
    make_tokenizer,
    module,
    numbered_chats,
    sequences,
    shown,
    trained,
)

END = "<|im_end|>"
HISTORY = chat("q1", "a1", "q2")["messages"]
PAIR = {
    "conversations": [{"from": "human", "value": "Fruit?"}],
    "chosen": {"from": "gpt", "value": "Mango."},
    "rejected": {"from": "gpt", "value": "Brick."},
}


def with_tools(rows, **options):
    return module(rows, make_tokenizer(WITH_TOOLS), **options)


@pytest.mark.parametrize(
    "mark",
    [{"loss": 0}, {"loss_weight": 0.0}, {"train": False}, {"training": "false"}, {"label": False}],
)
def test_a_marked_reply_is_only_context(mark):
    row = chat("q1", "bad", "q2", "good")
    row["messages"][1] |= mark
    assert trained(module([row])) == [[f"good{END}"]]
    assert len(trained(module([row], ignore=list(mark)))[0]) == 2


def test_a_marked_prompt_is_not_trained_by_train_on_all():
    row = {"messages": [say("user", "q", train=False), say("assistant", "a")]}
    assert trained(module([row])) == [[f"a{END}"]]
    with pytest.raises(DataError, match="train/0 .*train_on='assistant'"):
        module([row], train_on="all").prepare_data()


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": "False"}, {"kto_tag": 0}, {"Weight": "0.00"}]
)
def test_rows_marked_bad_are_left_out_and_counted_even_if_they_are_most(mark):
    rows = [{"prompt": f"q{i}", "completion": "bad"} | mark for i in range(3)]
    data = module([*rows, {"prompt": "q", "completion": "good", "label": True}])
    assert trained(data) == [[f"good{END}"]]
    assert "dropped 3 marked bad" in data.summary()


def test_a_label_of_0_may_be_a_verdict_or_a_class():
    rows = [{"prompt": f"q{i}", "completion": f"a{i}", "label": i} for i in range(2)]
    with pytest.raises(DataError, match="train/0 .*columns=.*ignore="):
        module(rows).prepare_data()
    assert len(shown(module(rows, ignore=["label"]))) == 2
    assert trained(module(rows, columns={"label": "label"})) == [[f"a1{END}"]]


@pytest.mark.parametrize(
    "target",
    [
        {"response": "a2"},
        {"answer": say("assistant", "a2")},
        {"output": [say("assistant", [text("a2")])]},
        {"chosen": {"from": "gpt", "value": "a2"}},
        {"chosen": [*HISTORY, say("assistant", "a2")]},
    ],
)
def test_a_target_beside_messages_is_what_is_trained(target):
    (seen,) = shown(module([{"messages": HISTORY} | target]))
    assert seen == shown(module([chat("q1", "a1", "q2", "a2")], train_on="last"))[0]


def test_a_reply_both_in_the_messages_and_beside_them():
    row = chat("q", "draft")
    assert "'answer', 'response'" in module([row | {"response": "draft", "answer": 4}]).summary()
    with pytest.raises(DataError, match="another reply in 'response'"):
        module([row | {"response": "final"}]).prepare_data()
    data = module([row | {"response": "final"}], columns={"completion": "response"})
    assert trained(data) == [[f"final{END}"]]


@pytest.mark.parametrize(
    "pair",
    [
        PAIR,
        {"prompt": "Fruit?", "chosen": "Mango.", "rejected": "Brick."},
        {"prompt": "Fruit?", "chosen": chat("Fruit?", "Mango.")["messages"], "rejected": HISTORY},
        {"chosen": chat("Fruit?", "Mango.")["messages"], "rejected": HISTORY},
    ],
)
def test_pairs_are_refused_with_the_way_to_train_on_the_chosen_replies(pair):
    with pytest.raises(DataError, match="PreferenceDataModule.*columns={'completion': 'chosen'}"):
        module([pair]).prepare_data()
    data = module([pair], columns={"completion": "chosen"})
    assert shown(data) == shown(module([chat("Fruit?", "Mango.")]))


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat("q", "a") | {"images": ["a.png"]}, "images"),
        (chat("q", "a") | {"audios": ["a.wav"]}, "audios"),
        (chat("q", "a") | {"video_path": "clips/7"}, "video_path"),
        (chat("q", "a") | {"file_name": "a.JPG"}, "file_name"),
        (chat("q", "a") | {"scan": {"bytes": None, "path": "7"}}, "scan"),
        (chat("q", "a") | {"weight": 0.5}, "weight"),
        ([say("user", "q", images=["a.png"]), say("assistant", "a")], "images"),
        ([say("user", "q"), say("assistant", "a", mask=True)], "mask"),
        (
            [say("user", "q"), say("assistant", "a", train_detail=[{"train": False}])],
            "train_detail",
        ),
        ([say("user", "q"), say("assistant", [text("a") | {"loss": 0}])], "loss"),
        (chat("q", "a", system="s") | {"system": "other"}, "system"),
    ],
)
def test_a_field_that_bears_on_learning_is_refused_unless_ignored(row, name):
    rows = [{"messages": row} if isinstance(row, list) else row]
    with pytest.raises(DataError, match=rf"train/0 .*ignore=\['{name}'\]"):
        module(rows).prepare_data()
    for _ in ("cold", "warm"):
        assert f"Ignored as asked: '{name}'" in module(rows, ignore=[name]).summary()


def test_harmless_fields_are_named_also_on_a_warm_start():
    rows = [chat("q", "a") | {"images": [], "id": 1, "topic": "test"}]
    for _ in ("cold", "warm"):
        assert "columns: 'images', 'id', 'topic' (see train/0)" in module(rows).summary()


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"prompt": "q", "output": "a", "response": "b"}, "completion"),
        ({"prompt": "q", "query": "other", "output": "a"}, "prompt"),
        (chat("q", "a") | {"conversations": HISTORY}, "messages"),
    ],
)
def test_two_columns_for_one_field_are_a_tie(row, field):
    with pytest.raises(DataError, match=f"columns={{'{field}':"):
        module([row]).prepare_data()


def test_the_columns_in_use_are_stated():
    summary = module([{"problem": "q", "solution": "so 4", "answer": "4"}]).summary()
    assert "Prompt: 'problem'" in summary and "Completion: 'solution'" in summary
    assert "Unused column: 'answer'" in summary


def test_documents_reach_a_template_that_shows_them():
    template = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + CHATML
    row = chat("q", "a") | {"documents": [{"text": "fact"}]}
    assert shown(module([row], make_tokenizer(template)))[0].startswith("[fact]")
    with pytest.raises(DataError, match="documents"):
        module([row]).prepare_data()


def test_thinking_parts_give_the_text_of_a_template_that_reads_them():
    parts = "{% for p in m.content %}{{ p.text or '[' ~ p.thinking ~ ']' }}{% endfor %}"
    either = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    thought = {"type": "thinking", "thinking": [text("h"), text("m")]}
    row = {"messages": [say("user", "q"), say("assistant", [text("a"), thought, text("b")])]}
    data = module([row], make_tokenizer(CHATML.replace("{{ m.content }}", either)))
    assert trained(data) == [[f"a[hm]b{END}"]]


def test_a_thought_before_a_written_call_is_trained_with_it():
    value = f"<think>Hm.</think>\n<tool_call>{json.dumps(CALL['function'])}</tool_call>"
    row = {"conversations": [say("user", "q"), {"from": "function_call", "value": value}]}
    call = '<tool_call>weather {"city": "Oslo"}</tool_call>'
    assert trained(with_tools([row])) == [[f"<think>Hm.</think>{call}{END}"]]


def test_tool_markup_that_is_in_the_text_too_appears_once():
    written = f"Wait.\n<tool_call>{json.dumps(CALL['function'])}</tool_call>"
    system = say("system", f"<tools>{json.dumps([TOOL])}</tools>")
    messages = [system, say("user", "q"), say("assistant", written, tool_calls=[CALL])]
    (seen,) = shown(with_tools([{"messages": messages, "tools": [TOOL]}]))
    assert (seen.count("<tool_call>"), seen.count('"Now"'), seen.count("Wait.")) == (1, 1, 1)


class TestTokenisedRows:
    ROW = {"input_ids": [5, 6, 7, 8, 9, 0], "labels": [-100, 6, -100, 8, 9, -100]}

    def read(self, rows, **options):
        batch = next(iter(module(rows, **options).train_dataloader()))
        return batch["input_ids"].tolist(), batch["labels"].tolist()

    def test_they_are_used_as_they_are_and_need_no_template(self):
        found = self.read([self.ROW], tokenizer=make_tokenizer(None))
        assert found == ([self.ROW["input_ids"]], [self.ROW["labels"]])

    def test_padding_goes_and_the_arguments_hold(self):
        row = self.ROW | {"attention_mask": [1, 1, 1, 1, 1, 0]}
        assert self.read([row], train_on="last") == ([[5, 6, 7, 8, 9]], [[-100] * 3 + [8, 9]])
        assert self.read([row], max_length=4)[0] == [[5, 6, 7, 8]]
        masked = {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
        assert self.read([masked])[1] == [[-100, -100, 7]]

    def test_they_mix_with_text_and_equal_its_batches(self):
        rows = numbered_chats(4)
        pairs = sequences(next(iter(module(rows).train_dataloader())))
        tokenised = [{"input_ids": i.tolist(), "labels": y.tolist()} for i, y in pairs]
        mixed = module([rows[0], *tokenised, rows[1]])
        assert sorted(shown(mixed)) == sorted(shown(module(rows)) + shown(module(rows[:2])))

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"labels": [6, 7, 8, 9, 0, -100]}, "unshifted"),
            ({"labels": None}, "no labels"),
            ({"input_ids": [99999, 6, 7, 8, 9, 0]}, "tokenizer that made them"),
            ({"position_ids": [0, 1, 2, 0, 1, 2]}, "packed"),
            (chat("q", "a"), "ignore="),
        ],
    )
    def test_what_would_be_misread_is_refused(self, change, cause):
        with pytest.raises(DataError, match=f"train/0 .*{cause}"):
            module([self.ROW | change]).prepare_data()


class TestConvert:
    ROWS = [{"ask": f"q{i}", "say": f"a{i}", "id": i} for i in range(3)]

    def test_an_edit_to_anything_that_the_function_reads_shows(self):
        ending = ["!"]

        def convert(row):
            return chat(row["ask"], row["say"] + ending[0]) if row["ask"] == "q0" else None

        data = module(self.ROWS, convert=convert)
        assert trained(data) == [[f"a0!{END}"]]
        assert "dropped 2 left out by convert" in data.summary()
        assert "Unused column: 'id'" in data.summary()
        ending[0] = "?"
        assert trained(module(self.ROWS, convert=convert)) == [[f"a0?{END}"]]

    def test_it_sees_each_row_once_and_in_order_even_with_workers(self, monkeypatch):
        monkeypatch.setattr("datamodules.readers.json_rows.CHUNK_ROWS", 2)
        seen, rows = [], numbered_chats(20)
        data = module(rows, convert=lambda row: seen.append(dict(row)) or row, num_workers=2)
        assert shown(data) == shown(module(rows)) and seen == rows

    def test_a_failure_names_the_row(self):
        with pytest.raises(DataError, match="convert failed on train/0 with KeyError"):
            module(self.ROWS, convert=lambda row: row["missing"]).prepare_data()

    def test_a_mark_that_it_never_reads_is_not_lost(self):
        rows = [self.ROWS[0] | {"label": False}]
        with pytest.raises(DataError, match="'label'"):
            module(rows, convert=lambda row: chat(row["ask"], row["say"])).prepare_data()


def test_real_preference_and_picture_files(real_data):
    unpaired = real_data / "preference" / "kto_en_demo.json"
    bad = sum(not row["label"] for row in json.loads(unpaired.read_bytes()))
    assert f"dropped {bad} marked bad" in module(unpaired, max_lost=1).summary()
    with pytest.raises(DataError, match="PreferenceDataModule"):
        module(real_data / "preference" / "dpo_en_demo.json").prepare_data()
    with pytest.raises(DataError, match="chats.jsonl:1 .*'images'"):
        module(real_data / "vision" / "vqa_rad" / "chats.jsonl").prepare_data()


def test_ignoring_a_column_spares_the_keys_of_that_name_in_parts_and_calls():
    row = {"messages": [say("user", [text("q")]), say("assistant", None, tool_calls=[CALL])]}
    data = with_tools([row | {"id": 1, "name": "n", "text": "t"}], ignore=["id", "name", "text"])
    assert shown(data) == shown(with_tools([row]))


def test_a_log_without_its_response_does_not_train_its_history():
    rows = [{"messages": HISTORY, "response": reply} for reply in ("a2", None)]
    assert trained(module(rows)) == [[f"a2{END}"]]
    mixed = {"messages": HISTORY[:2], "question": None, "answer": None}
    assert trained(module([mixed])) == [[f"a1{END}"]]


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": "q",
            "user": "account-7",
            "output": [say("assistant", [text("a", "output_text")])],
        },
        {"prompt": say("user", "q"), "response": say("assistant", [text("a")], usage={})},
        {
            "prompt": [say("user", [text("q")])],
            "response": {"candidates": [{"content": {"parts": [{"text": "a"}]}}]},
        },
        {"question": "q", "choices": ["a", "b"], "answer": "a"},
    ],
)
def test_structure_never_reaches_the_text(row):
    assert shown(module([row])) == shown(module([chat("q", "a")]))


def test_a_validation_file_inside_the_data_folder_is_not_trained_on(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ("monday", "tuesday"):
        (folder / f"{name}.jsonl").write_text(json.dumps(chat("q", name)))
    data = module(folder, val=folder / "tuesday.jsonl")
    assert (trained(data), trained(data, "val")) == ([[f"monday{END}"]], [[f"tuesday{END}"]])
