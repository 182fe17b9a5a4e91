"""Chat data for the benchmarks: real files grown to a size, or made-up chats of real lengths."""

import importlib.util
import json
import os
from itertools import count
from pathlib import Path

import numpy as np

from datamodules.readers.origins import find_origins
from datamodules.text.chat.formats.reader import ChatReader

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = "the of and to in is that it for on with as was are this be at by not from or have"


def real_folder():
    root = os.environ.get("DATAMODULES_TEST_DATA")
    return Path(root, "chat") if root else None


def vendor_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def read_rows(path):
    (origin,) = find_origins(path)["train"]
    return [row for chunk in origin.chunks(()) for _, row in chunk]


def as_messages(row):
    return {"messages": ChatReader().read(row).messages}


def numbered(row, number):
    """The row with a number before each user turn, which makes it a distinct chat."""
    for turns, who, text in (("messages", "role", "content"), ("conversations", "from", "value")):
        if turns in row:
            mark = lambda m: m | {text: f"{number}. {m[text]}"}  # noqa: B023, E731
            return row | {
                turns: [mark(m) if m[who] in ("user", "human") else m for m in row[turns]]
            }
    key = "instruction" if "instruction" in row else "question"
    return row | {key: f"{number}. {row[key]}"}


def grown(rows, megabytes):
    """Yields distinct rows until they fill that much JSON."""
    size = 0
    for number in count():
        row = numbered(rows[number % len(rows)], number)
        yield row
        size += len(json.dumps(row, ensure_ascii=False).encode()) + 1
        if size >= megabytes * 1e6:
            return


def write_rows(path, rows):
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".json":
            json.dump(list(rows), file, ensure_ascii=False)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path


def training_chats(number):
    """English chats in a fixed random order, real if DATAMODULES_TEST_DATA is set; their name."""
    rng = np.random.default_rng(0)
    if (folder := real_folder()) and folder.is_dir():
        names = ("en_mtbench101.jsonl", "en_oasst_100trees.jsonl")
        rows = [row for name in names for row in read_rows(folder / name)]
        order = rng.permutation(max(number, len(rows)))[:number]
        return [numbered(rows[i % len(rows)], i) for i in order], "MT-Bench-101 and OASST chats"

    def turn(role, median):
        words = rng.choice(_WORDS.split(), int(rng.lognormal(np.log(median), 0.8)) + 1)
        return {"role": role, "content": " ".join(words)}

    pairs = (("user", 16), ("assistant", 65))
    chats = ([turn(*t) for t in pairs * rng.integers(1, 5)] for _ in range(number))
    return [{"messages": messages} for messages in chats], "made-up chats"
