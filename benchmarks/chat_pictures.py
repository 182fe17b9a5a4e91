"""Batches of chats with pictures, beside TRL's collator in a DataLoader.

    DATAMODULES_TEST_DATA=... python -m benchmarks.chat_pictures [--chats 48] [FILE]

The file has LLaMA-Factory's shape. Our cache is warm, and TRL's files are in the page cache.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import datasets
import transformers
from torch.utils.data import DataLoader
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from benchmarks.harness import epoch_of, print_setting, record, sample_rates
from datamodules import ChatSFTDataModule
from datamodules.loading.machine import usable_cores


def read_rows(path, count):
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    rows = rows[:: max(len(rows) // count, 1)][:count]
    return [row | {"images": [str(path.parent / name) for name in row["images"]]} for row in rows]


def trl_loader(rows, processor, batch_size, workers):
    """TRL takes no marks: it puts the pictures before the first user's text."""
    unmarked = [
        row
        | {
            "messages": [
                m | {"content": m["content"].replace("<image>", "")} for m in row["messages"]
            ]
        }
        for row in rows
    ]
    data = datasets.Dataset.from_list(unmarked).cast_column(
        "images", datasets.List(datasets.Image())
    )
    collator = DataCollatorForVisionLanguageModeling(processor)
    return DataLoader(
        data, batch_size, collate_fn=collator, num_workers=workers, persistent_workers=workers > 0
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = Path(os.environ.get("DATAMODULES_TEST_DATA", "."), "vision/vqa_rad/chats.jsonl")
    parser.add_argument("file", nargs="?", type=Path, default=usual)
    parser.add_argument("--processor", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--chats", type=int, default=48)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = read_rows(options.file.absolute(), options.chats)
    processor = transformers.AutoProcessor.from_pretrained(options.processor)
    print_setting("trl", "transformers", "torch")
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        data = ChatSFTDataModule(
            rows, processor, batch_size=options.batch_size, val_split=0, cache_dir=cache
        )
        contenders = {"Ours": epoch_of(data.train_dataloader(), "input_ids")}
        print(f"Preparing took {time.perf_counter() - start:.1f} s.\n")
        for workers in (0, usable_cores()):
            loader = trl_loader(rows, processor, options.batch_size, workers)
            contenders[f"TRL, {workers} workers"] = epoch_of(loader, "input_ids")
        rates = sample_rates(contenders, options.rounds)
    record("Batches of chats with pictures", "chats/s", rates.pop("Ours"), rates)


if __name__ == "__main__":
    main()
