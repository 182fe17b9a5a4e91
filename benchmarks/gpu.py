"""Runs every GPU test and benchmark, and prints their tables.

python -m benchmarks.gpu --cifar10 DATA_DIR --photos PHOTOS
"""

import argparse
import subprocess
import sys
import time

import torch

from benchmarks.harness import print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="data", help="holds CIFAR-10, or is to get it")
    parser.add_argument("--photos", required=True, help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--language_model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", help="some of: tests, cifar10, images, chat")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    parts = {
        "tests": ["pytest", "-q", "-m", "gpu", "--tb=short", "--disable-warnings"],
        "cifar10": ["benchmarks.cifar10_gpu", options.cifar10],
        "images": ["benchmarks.image_folder_gpu", options.photos],
        "chat": ["benchmarks.chat_gpu", options.language_model],
    }
    rows = []
    for name in options.only or parts:
        print(f"## {name}\n", flush=True)
        start = time.perf_counter()
        code = subprocess.call([sys.executable, "-m", *parts[name]])
        rows.append([name, "failed" if code else "ran", f"{time.perf_counter() - start:.0f}"])
    print_table(["Part", "Result", "Seconds"], rows)
    sys.exit(any(row[1] == "failed" for row in rows))


if __name__ == "__main__":
    main()
