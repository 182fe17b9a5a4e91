"""Token windows beside nanoGPT's way of reading them, and tokenising beside `datasets.map`.

python -m benchmarks.arrays_tokens SCRATCH_DIR CHAT_JSONL...

The text is that of the chats' messages, one document for each chat.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.harness import print_setting, record, sample_rates
from datamodules import TokenDataModule

SEQ_LEN, BATCH_SIZE, TOKENS = 1024, 16, 1 << 26


def sliced(path):
    """A slice of the map for each window, stacked, with labels."""
    ids = np.asarray(np.memmap(path, np.uint16, "r"))
    starts = np.random.default_rng().permutation(len(ids) // SEQ_LEN) * SEQ_LEN
    for batch in starts.reshape(-1, BATCH_SIZE).tolist():
        x = torch.stack([torch.from_numpy(ids[i : i + SEQ_LEN].astype(np.int64)) for i in batch])
        yield {"input_ids": x, "labels": x.clone()}


def count(batches):
    return sum(batch["input_ids"].numel() for batch in batches())


def tokenise_ours(path, tokenizer):
    with tempfile.TemporaryDirectory() as cache:
        data = TokenDataModule(path, SEQ_LEN, tokenizer, cache_dir=cache)
        return len(data.parts["train"].data.tokens)


def tokenise_by_datasets(path, tokenizer):
    """One process, since the tokenizer already uses every core. It does not cut windows."""

    def encode(rows):
        encoded = tokenizer.backend_tokenizer.encode_batch_fast(
            rows["text"], add_special_tokens=False
        )
        ids = [[*encoding.ids, tokenizer.eos_token_id] for encoding in encoded]
        return {"ids": ids, "length": list(map(len, ids))}

    with tempfile.TemporaryDirectory() as cache:
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        rows = rows.map(encode, batched=True, remove_columns="text", new_fingerprint="ids")
        return int(rows.data["length"].to_numpy().sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("chats", type=Path, nargs="+")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    print_setting("torch", "datasets", "tokenizers", "fastokens")
    ids, text = args.scratch / "tokens.bin", args.scratch / "text.jsonl"
    np.random.default_rng(0).integers(1000, size=TOKENS, dtype=np.uint16).tofile(ids)
    chats = [json.loads(line) for path in args.chats for line in path.read_bytes().splitlines()]
    documents = ("\n".join(turn["content"] or "" for turn in chat["messages"]) for chat in chats)
    text.write_text("\n".join(json.dumps({"text": document}) for document in documents))

    data = partial(
        TokenDataModule, ids, SEQ_LEN, batch_size=BATCH_SIZE, val_split=0, eos_token_id=0
    )
    reading = {
        "Shuffled token windows": data().train_dataloader().__iter__,
        "Shuffled token windows, isolate_documents": data(isolate_documents=True)
        .train_dataloader()
        .__iter__,
        "NumPy loop": partial(sliced, ids),
    }
    rates = sample_rates({name: partial(count, batches) for name, batches in reading.items()}, 3)
    peers = {"NumPy loop": rates.pop("NumPy loop")}
    for work, samples in rates.items():
        record(work, "tokens/s", samples, peers)

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenising = {"ours": tokenise_ours, "datasets.map": tokenise_by_datasets}
    rates = sample_rates({name: partial(f, text, tokenizer) for name, f in tokenising.items()}, 3)
    record("Tokenising JSONL for GPT-2", "tokens/s", rates.pop("ours"), rates)


if __name__ == "__main__":
    main()
