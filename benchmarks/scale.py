"""Time and memory at the usual size and at ten times that, each in a fresh process.

python -m benchmarks.scale [--only images chats rows]

Memory is the peak beyond the imports, less mapped files, which the kernel can drop at will.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import chat_data, image_folder_data
from benchmarks.harness import print_setting, print_table


def images(work, count):
    return "ImageFolderDataModule", {
        "root": image_folder_data.thumbnails(work, count),
        "image_size": 32,
    }


def chats(work, count):
    with (work / "chats.jsonl").open("w") as file:
        for n in range(count):
            turns = {"user": f"What is {n} and {n % 977}?", "assistant": f"It is {n + n % 977}."}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    return "ChatSFTDataModule", {"data": work / "chats.jsonl", "tokenizer": chat_data.MODEL}


def rows(work, count):
    rng = np.random.default_rng(0)
    np.save(work / "x.npy", rng.random((count, 4), np.float32))
    np.save(work / "y.npy", rng.integers(10, size=count, dtype=np.uint8))
    return "MemmapDataModule", {
        "data": work / "x.npy",
        "labels": work / "y.npy",
        "normalize": "standard",
    }


KINDS = {"images": (images, 100_000), "chats": (chats, 100_000), "rows": (rows, 10_000_000)}


def own_memory():
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def measure(name, arguments, results):
    import datamodules

    data = getattr(datamodules, name)(batch_size=1024, **arguments)
    samples = [own_memory()]

    def watch():
        while True:
            samples.append(own_memory())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    data.prepare_data()
    prepared = time.perf_counter()
    for _ in data.train_dataloader():
        pass
    results.put((prepared - start, time.perf_counter() - prepared, max(samples) - samples[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--work", help="keep the data in this folder, and reuse it")
    options = parser.parse_args()
    print_setting("torch", "numpy")
    context, table = multiprocessing.get_context("spawn"), []
    for kind in options.only:
        write, usual = KINDS[kind]
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                work = Path(options.work or scratch, f"{kind}-{count}")
                work.mkdir(parents=True, exist_ok=True)
                name, arguments = write(work, count)
                results, arguments["cache_dir"] = context.SimpleQueue(), f"{scratch}/cache"
                process = context.Process(target=measure, args=(name, arguments, results))
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"{count:,} {kind} failed.")
                prepare, epoch, memory = results.get()
            table.append(
                [f"{count:,} {kind}", f"{prepare:.1f}", f"{epoch:.1f}", f"{memory / 1e6:.0f}"]
            )
    print_table(["Data", "Preparing, s", "An epoch, s", "Memory, MB"], table)


if __name__ == "__main__":
    main()
