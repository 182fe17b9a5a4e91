"""A row matches a shape whole. What is left over is harmless, or stops the run with advice."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from datamodules import DataError
from datamodules.text.chat.formats.names import COMMON_COLUMNS, METADATA, REPLY, TAGS, RowFormat
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.formats.shapes import SHAPES
from datamodules.text.chat.formats.vendors import REQUEST_KEYS, RESPONSE_KEYS, VENDORS
from tests.text.preference import support as pairs
from tests.text.support import chat, module, shown


def questions(**columns):
    """Three rows. Each further column is a function of the row's number."""
    return [
        {"question": f"q{i}", "answer": f"a{i}"} | {name: of(i) for name, of in columns.items()}
        for i in range(3)
    ]


def plain():
    return shown(module(questions()))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("options", lambda i: ["red", f"blue {i}"]),
        ("options", lambda i: {"A": "red", "B": f"blue {i}"}),
        ("choices", lambda i: [i, i + 1]),
        ("passage", lambda i: f"It was day {i}."),
        ("schema", lambda i: "CREATE TABLE t" * (i == 2)),
        ("status", lambda i: ("in_progress", "done")[i % 2]),
        ("user", lambda i: f"someone {i}"),
        ("source", lambda i: f"A long text {i} that is to be translated. " * 3),
    ],
)
def test_an_unused_column_that_varies_is_an_error_until_it_is_ignored(column, value):
    rows = questions(**{column: value})
    for _ in ("cold", "warm"):
        with pytest.raises(DataError, match=rf"train/. .*'{column}'.*ignore=\['{column}'\]"):
            module(rows).prepare_data()
    assert shown(module(rows, ignore=[column])) == plain()


def test_an_option_that_the_question_mentions_is_no_copy_of_it():
    rows = [{"question": f"red{i} or blue?", "A": f"red{i}", "answer": "A"} for i in range(2)]
    with pytest.raises(DataError, match="the column 'A'"):
        module(rows).prepare_data()


def test_a_column_that_varies_only_between_files_is_an_error_too(tmp_path):
    for number, row in enumerate(questions(passage=lambda i: f"text {i}")):
        (tmp_path / f"part{number}.jsonl").write_text(json.dumps(row))
    with pytest.raises(DataError, match="part1.jsonl:1 .*'passage'.*part0.jsonl:1"):
        module(tmp_path).prepare_data()


def test_ids_numbers_tags_constants_and_copies_are_only_named(tmp_path):
    rows = questions(
        id=lambda i: f"row {i}",
        promptId=lambda i: f"p{i}",
        score=lambda i: i / 3,
        source=lambda i: f"set {i}",
        status=lambda i: "in_progress",
        user=lambda i: "someone",
        original=lambda i: f"q{i}",
    )
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    for data in (module(rows), module(tmp_path / "rows.csv")):
        assert shown(data) == plain()
        assert "'id', 'promptId', 'score', 'source', 'status', 'user', 'original'" in data.summary()


def test_a_users_name_does_not_join_the_input():
    rows = [{"user": "someone", "input": f"q{i}", "output": f"a{i}"} for i in range(3)]
    assert shown(module(rows)) == plain()


def test_options_join_the_prompt_by_name_or_by_convert():
    rows = [{"question": "Sky?", "options": f"A red, B {c}", "answer": "B"} for c in ("x", "y")]
    assert "Sky?\n\nA red, B x" in shown(module(rows, columns={"input": "options"}))[0]

    def convert(row):
        return chat(row["options"], row["answer"])

    assert "A red, B y" in shown(module(rows, convert=convert))[1]


def test_unknown_columns_are_listed_and_the_formats_are_not():
    with pytest.raises(DataError, match="'input', 'target'.*columns=") as raised:
        module([{"input": "q", "target": "a"}]).prepare_data()
    assert "ShareGPT" not in str(raised.value)


FORMATTED = [
    "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n",
    "Be brief.<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<s>[INST] q [/INST]",
    "<start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\n",
    "<|user|>\nq</s>\n<|assistant|>\n",
    "Human: q\nAssistant:",
    "\n\nHuman: q1\n\nAssistant: a1\n\nHuman: q2\n\nAssistant:",
    json.dumps([{"content": "q " * 2000, "role": "user"}]),
    "### Human: q### Assistant: a### Human: more",
    json.dumps(chat("q")),
    json.dumps(chat("q")["messages"])[:-3],
]


@pytest.mark.parametrize("prompt", FORMATTED, ids=lambda prompt: prompt[:40])
def test_a_prompt_that_is_formatted_already_is_refused(prompt):
    with pytest.raises(DataError, match="already formatted.*convert="):
        ChatReader().read({"prompt": prompt, "completion": "a"})
    with pytest.raises(DataError, match="already formatted"):
        ChatReader(RowFormat(pairs=True)).read_pair(pairs.pair(prompt, "a", "b"))
    assert ChatReader().read(chat(prompt, "a")).messages[0]["content"] == prompt


@pytest.mark.parametrize(
    "prompt", ["What does <|im_end|> mean?", "Human: Homo sapiens. Dog:", '{"role": "nurse"}']
)
def test_a_prompt_about_such_things_stays_text(prompt):
    assert ChatReader().read({"prompt": prompt, "completion": "a"}).messages[0]["content"] == prompt


def test_a_reply_that_spells_out_messages_is_refused_and_other_json_stays_text():
    rows = [{"prompt": "q", "completion": json.dumps(chat("q", "a")["messages"][1:])}]
    with pytest.raises(DataError, match="a reply that is already formatted.*convert="):
        module(rows).prepare_data()
    data = module(rows, convert=lambda row: row | {"completion": json.loads(row["completion"])})
    assert shown(data) == shown(module([chat("q", "a")]))
    record = '{"role": "user", "name": "Ann"}'
    assert ChatReader().read({"prompt": "q", "completion": record}).messages[1]["content"] == record


def test_a_second_system_prompt_is_refused_even_if_it_never_varies():
    rows = questions(system=lambda i: "Be brief.", instructions=lambda i: "Answer in French.")
    with pytest.raises(DataError, match=r"another system.*ignore=\['instructions'\]"):
        module(rows).prepare_data()


def test_a_picture_tag_is_refused_without_a_processor():
    rows = [chat("Picture 1: <img>0.png</img> What is it?", "A cat.")]
    with pytest.raises(DataError, match=r"train/0 .*processor.*ignore=\['img'\]"):
        module(rows).prepare_data()
    assert "<img>0.png</img>" in shown(module(rows, ignore=["img"]))[0]


@pytest.mark.parametrize("verdict", ["label", "winner", "better_response_id", "gold"])
def test_a_column_that_says_which_output_won_is_an_error(verdict):
    rows = [{"input": f"q{i}", "a": "one", "b": "two", verdict: 1 + i % 2} for i in range(4)]
    with pytest.raises(DataError, match=f"'{verdict}'.*which reply is better.*convert="):
        pairs.module(rows, columns={"chosen": "a", "rejected": "b"}).prepare_data()

    def convert(row):
        return pairs.pair(row["input"], *[row["a"], row["b"]][:: 3 - 2 * row[verdict]])

    chosen = pairs.shown(pairs.module(rows, convert=convert))[:4]
    assert sum("«one" in text for text in chosen) == 2


GOOD, BAD = (chat("q1", "a1", "q2", last)["messages"] for last in ("good", "bad"))


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": GOOD, "rejected_response": "bad"}, None),
        ({"messages": GOOD, "rejected_messages": BAD}, None),
        ({"chosen_messages": GOOD, "rejected_messages": BAD}, None),
        ({"messages": GOOD, "worse": "bad"}, {"rejected": "worse"}),
        ({"messages": GOOD, "worse": "bad"}, {"chosen": "messages", "rejected": "worse"}),
        ({"messages": GOOD, "worse": "bad"}, {"messages": "messages", "rejected": "worse"}),
    ],
)
def test_a_whole_chat_may_be_the_chosen_side(row, columns):
    reader = ChatReader(RowFormat.checked(columns, None, pairs=True))
    assert reader.read_pair(row) == reader.read_pair({"chosen": GOOD, "rejected": BAD})


def test_the_advice_for_such_a_pair_among_chats_works():
    rows = [{"messages": GOOD, "rejected_response": "bad"}]
    with pytest.raises(DataError, match=r"PreferenceDataModule.*ignore=\['rejected_response'\]"):
        module(rows).prepare_data()
    assert shown(module(rows, ignore=["rejected_response"])) == shown(module([GOOD]))


def test_a_bare_prompt_is_a_pair_to_predict_on():
    reader = ChatReader(RowFormat(pairs=True), takes_prompts=True)
    chosen, rejected, _ = reader.read_pair({"prompt": "q"})
    assert chosen.messages == rejected.messages == chat("q", "")["messages"]


def test_the_manual_prints_the_tables_of_shapes_and_vendors():
    manual = (Path(__file__).parents[4] / "docs" / "chat.md").read_text(encoding="utf-8")

    def cell(fields):
        listed = "; ".join(" or ".join(map("`{}`".format, names)) for names in fields)
        return listed.replace(" or ".join(map("`{}`".format, REPLY)), "a reply")

    rows = [f"| {s.name} | {cell(s.needs.values())} | {cell(s.takes.values())} |" for s in SHAPES]
    table = manual.partition("| Shape | It needs | It may have |\n|---|---|---|\n")[2]
    assert table.partition("\n\n")[0].splitlines() == rows
    rows = [f"| {v.name} | The {v.place} {cell([v.names])} |" for v in VENDORS]
    table = manual.partition("that vendor's if it has |\n|---|---|\n")[2]
    assert table.partition("\n\n")[0].splitlines() == rows
    named = set(re.findall(r"`(\w+)`", manual))
    assert named >= {*REPLY, *METADATA, *TAGS, *(n for own in COMMON_COLUMNS.values() for n in own)}
    assert named >= {*REQUEST_KEYS, *RESPONSE_KEYS}


def test_a_list_of_answers_beside_a_whole_chat_needs_a_decision():
    rows = [chat("q", "a") | {"answer": ["x", "y"]}]
    with pytest.raises(DataError, match=r"ignore=\['answer'\]"):
        module(rows).prepare_data()
    assert shown(module(rows, ignore=["answer"])) == shown(module([chat("q", "a")]))


def test_pairs_are_predicted_from_prompts_too():
    data = pairs.module(
        pairs.numbered_pairs(2), predict=[{"prompt": "q"}, pairs.pair("r", "a", "b")]
    )
    batch, index = next(iter(data.predict_dataloader()))
    assert sorted(index.tolist()) == [0, 1] and len(batch["input_ids"]) == 4


def test_a_varying_column_of_bytes_is_no_number():
    reader = ChatReader()
    for row in questions(scan=lambda i: bytes([i])):
        reader.read(row)
    assert len(reader.account("")["values"]["scan"]) == 2


def test_a_transcript_may_be_what_an_instruction_is_about():
    row = {"instruction": "Sum up.", "input": "Human: q\n\nAssistant: a", "output": "b"}
    assert ChatReader().read(row).messages[0]["content"] == f"Sum up.\n\n{row['input']}"
    with pytest.raises(DataError, match="already formatted"):
        ChatReader().read(row | {"input": chat("q")["messages"]})
