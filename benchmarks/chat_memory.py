"""Peak memory and time of preparing a small and a large JSONL file of chats.

DATAMODULES_TEST_DATA=... python -m benchmarks.chat_memory [--megabytes 200 2000]
"""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import transformers

from benchmarks import chat_data
from benchmarks.chat_training import be_quiet
from benchmarks.harness import print_table
from datamodules import ChatSFTDataModule


def first_batch(path, tokenizer):
    data = ChatSFTDataModule(path, tokenizer, packing=True, cache_dir=path.parent / "cache")
    data.setup("fit")
    next(iter(data.train_dataloader()))


def seconds_and_peak_megabytes(*arguments):
    """Memory is what the process and its workers hold alone, beyond the loaded libraries."""
    child = multiprocessing.get_context("fork").Process(target=first_batch, args=arguments)
    start, peak = time.perf_counter(), 0
    child.start()
    while child.exitcode is None:
        with suppress(psutil.Error):
            family = psutil.Process().children(recursive=True)
            peak = max(peak, sum(process.memory_full_info().uss for process in family))
        child.join(0.5)
    if child.exitcode:
        raise RuntimeError("Preparing failed; see above.")
    return time.perf_counter() - start, peak / 1e6


def measure(megabytes, rows, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        path = chat_data.write_rows(Path(folder, "chats.jsonl"), chat_data.grown(rows, megabytes))
        cold, peak = seconds_and_peak_megabytes(path, tokenizer)
        warm, _ = seconds_and_peak_megabytes(path, tokenizer)
    return f"{megabytes:,g} MB", f"{cold:.1f} s", f"{peak:,.0f} MB", f"{warm:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[200, 2000])
    options = parser.parse_args()
    be_quiet()
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_data.MODEL)
    rows, _ = chat_data.training_chats(2000)
    table = (measure(megabytes, rows, tokenizer) for megabytes in options.megabytes)
    print_table(["JSONL", "First start", "Peak memory", "Warm start"], table)


if __name__ == "__main__":
    main()
