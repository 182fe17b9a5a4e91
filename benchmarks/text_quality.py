"""The text checks on real chats: false alarms, planted faults, and speed beside ftfy and rensa.

DATAMODULES_TEST_DATA=... python -m benchmarks.text_quality [--megabytes 20] [--loss_model NAME]
"""

import argparse
import shutil
import string
import tempfile
import time
from collections import Counter
from pathlib import Path

import ftfy
import numpy as np
import rensa
import transformers

from benchmarks import chat_data
from benchmarks.harness import median_rates, print_setting, print_table
from datamodules import ChatSFTDataModule
from datamodules.text.quality.checks import GARBAGE

PLANTED = 100


def items_of(data, kind):
    return {issue.item for issue in data.report if issue.issue == kind}


def false_alarms(tokenizer, cache):
    for path in sorted(chat_data.real_folder().glob("*.json*")):
        template = chat_data.vendor_template("qwen2_5") if "tools" in path.name else None
        data = ChatSFTDataModule(path, tokenizer, 16384, chat_template=template, cache_dir=cache)
        garbage = set().union(*(items_of(data, kind) for kind in GARBAGE))
        counts = Counter(issue.issue for issue in data.report)
        chats = sum(data.report.counts.values())
        yield path.name, chats, len(garbage), counts["near duplicate"], counts["several answers"]


def with_replies(row, change):
    """The chat with its longest reply changed."""
    messages = list(row["messages"])
    at = max(range(len(messages)), key=lambda n: reply_length(messages[n]))
    messages[at] = messages[at] | {"content": change(messages[at]["content"])}
    return {"messages": messages}


def reply_length(message):
    return len(message["content"]) * (message["role"] == "assistant")


def faults(rng):
    """Each fault's description, the kind that should be flagged, and what it does to a reply."""

    def soup(alphabet):
        return lambda _: "".join(rng.choice(list(alphabet), rng.integers(60, 300)))

    def reworded(share):
        def reword(text):
            words = text.split(" ") if text.isascii() else list(text)
            for at in rng.choice(len(words), max(round(share * len(words)), 1), replace=False):
                words[at] = "other" if text.isascii() else "某"
            return (" " if text.isascii() else "").join(words)

        return reword

    def misread(encoding):
        return lambda text: f"{text} — it’s so.".encode().decode(encoding, "replace")

    return [
        ("UTF-8 read as Latin-1", "broken encoding", misread("latin-1")),
        ("UTF-8 read as Windows-1252", "broken encoding", misread("cp1252")),
        ("one control character", "control characters", lambda t: t[:9] + "\x08" + t[9:]),
        ("random symbols", "symbol soup", soup(string.punctuation)),
        ("random symbols, 16% digits", "symbol soup", soup(string.punctuation + "012345")),
        ("random printable ASCII", "symbol soup", soup(string.printable[:94])),
        ("last 12 characters 60 times", "repetition", lambda t: t + t[-12:] * 60),
        ("the reply 5 times", "repetition", lambda t: f"{t} " * 5),
        ("copy, 2% of a reply changed", "near duplicate", reworded(0.02)),
        ("copy, 5% of a reply changed", "near duplicate", reworded(0.05)),
        ("validation chat, 5% of a reply changed", "overlap", reworded(0.05)),
    ]


def planted(tokenizer, cache):
    rng, names = np.random.default_rng(0), ("en_mtbench101.jsonl", "zh_crosswoz.jsonl")
    sets = [chat_data.read_rows(chat_data.real_folder() / name) for name in names]
    for description, kind, change in faults(rng):
        found = []
        for rows in sets:
            chosen = [rows[at] for at in rng.choice(len(rows), PLANTED, replace=False)]
            others = rows if kind == "near duplicate" else [r for r in rows if r not in chosen]
            train = others + [with_replies(row, change) for row in chosen]
            val = chosen if kind == "overlap" else None
            data = ChatSFTDataModule(train, tokenizer, 16384, val=val, cache_dir=cache)
            wanted = {f"train/{len(others) + at}" for at in range(PLANTED)}
            found.append(f"{len(items_of(data, kind) & wanted) / PLANTED:.0%}")
        yield description, kind, *found


def peers(texts):
    """Broken encodings and near-duplicates only, of texts that are in memory already."""
    broken = sum(map(ftfy.is_bad, texts))
    words = (text.lower().split() for text in texts)
    phrases = [list(map(" ".join, zip(some, some[1:], some[2:], strict=False))) for some in words]
    signatures = rensa.RMinHash.digest_matrix_from_token_sets(phrases, 96, 0)
    flags = rensa.RMinHashLSH(0.7, 96, 24).query_duplicate_flags_matrix_one_shot(signatures)
    return broken, sum(flags)


def speed(tokenizer, folder, megabytes):
    rows = list(chat_data.grown(chat_data.training_chats(1952)[0], megabytes))
    path = chat_data.write_rows(folder / "grown.jsonl", rows)
    texts = ["\n".join(message["content"] for message in row["messages"]) for row in rows]
    seconds = {name: [] for name in ("prepare", "check", "warm", "drop")}

    def timed(name, work):
        start = time.perf_counter()
        work()
        seconds[name].append(time.perf_counter() - start)

    def make(**options):
        return ChatSFTDataModule(path, tokenizer, cache_dir=folder / "speed", **options)

    def first_batch(data):
        data.prepare_data()
        data.setup("fit")
        next(iter(data.train_dataloader()))

    def ours():
        shutil.rmtree(folder / "speed", ignore_errors=True)
        data = make()
        timed("prepare", lambda: first_batch(data))
        timed("check", lambda: data.report)
        timed("warm", lambda: first_batch(make()))
        timed("drop", lambda: first_batch(make(drop=[*GARBAGE, "near duplicate"])))
        return 1

    theirs = 1 / median_rates({"ours": ours, "peers": lambda: bool(peers(texts))}, 3)["peers"]
    prepare, check, warm, drop = (np.median(values[1:]) for values in seconds.values())
    cells = [f"{value:.2f} s" for value in (prepare, warm, drop, check, theirs)]
    return f"{len(rows):,} ({megabytes:g} MB)", *cells, f"{theirs / check:.1f}x"


def high_loss(tokenizer, cache, model):
    """Shuffled words pass every other check."""
    rng = np.random.default_rng(0)
    rows = [
        {"messages": row["messages"][:2]}
        for row in chat_data.read_rows(chat_data.real_folder() / "en_mtbench101.jsonl")[::7]
    ]
    for at in range(0, len(rows), 10):
        rows[at] = with_replies(rows[at], lambda text: " ".join(rng.permutation(text.split())))
    data = ChatSFTDataModule(rows, tokenizer, loss_model=model, cache_dir=cache)
    shuffled, flagged = (
        {f"train/{at}" for at in range(0, len(rows), 10)},
        items_of(data, "high loss"),
    )
    return len(rows), f"{len(flagged & shuffled)} of {len(shuffled)}", len(flagged - shuffled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--megabytes", type=float, nargs="+", default=[2, 20])
    parser.add_argument("--loss_model", help="Also find shuffled replies by this model's loss.")
    options = parser.parse_args()
    if not chat_data.real_folder():
        parser.error("set DATAMODULES_TEST_DATA")
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_data.MODEL)
    print_setting("numba", "ftfy", "rensa")
    with tempfile.TemporaryDirectory() as cache:
        if options.only != "speed":
            header = ["File", "Chats", "Garbage", "Near duplicates", "Several answers"]
            print_table(header, list(false_alarms(tokenizer, cache)))
            print_table(["Planted", "Kind", "English", "Chinese"], list(planted(tokenizer, cache)))
        if options.loss_model:
            row = high_loss(tokenizer, cache, options.loss_model)
            print_table(["Chats", "Shuffled replies flagged", "Others flagged"], [row])
        if options.only != "accuracy":
            header = ["Chats", "First batch", "Warm", "Warm, dropping", "All checks"]
            rows = [speed(tokenizer, Path(cache), size) for size in options.megabytes]
            print_table([*header, "ftfy and rensa", "Ratio"], rows)


if __name__ == "__main__":
    main()
