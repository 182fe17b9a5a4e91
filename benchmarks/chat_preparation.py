"""From a chat file to the first packed batch, beside TRL's SFTTrainer.

    DATAMODULES_TEST_DATA=... python -m benchmarks.chat_preparation [--megabytes 20] [FILE ...]

Every run is a fresh forked process with an empty cache; libraries and the tokenizer are loaded.
"""

import argparse
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import datasets
import transformers
from trl import SFTConfig, SFTTrainer

from benchmarks import chat_data
from benchmarks.harness import print_setting, print_table
from datamodules import ChatSFTDataModule
from datamodules.loading.machine import usable_cores

# For a tokenizer without a template. TRL needs the generation tags.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def ours(path, tokenizer, max_length, cache, fast=True):
    if not fast:
        sys.modules["fastokens"] = None
    data = ChatSFTDataModule(path, tokenizer, max_length, packing=True, cache_dir=cache)
    data.prepare_data()
    data.setup("fit")
    return next(iter(data.train_dataloader()))


def theirs(path, tokenizer, max_length, cache, processes, model):
    rows = datasets.load_dataset("json", data_files=str(path), cache_dir=cache, split="train")
    config = SFTConfig(
        cache,
        assistant_only_loss=True,
        packing=True,
        max_length=max_length,
        dataset_num_proc=processes if processes > 1 else None,
        use_cpu=True,
        report_to="none",
    )
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return next(iter(trainer.get_train_dataloader()))


def seconds_in_child(work, cache):
    """Forked, so that no contender leaves thread pools or settings behind for the next."""
    context = multiprocessing.get_context("fork")
    seconds = context.Value("d", float("nan"))

    def timed():
        start = time.perf_counter()
        work(cache)
        seconds.value = time.perf_counter() - start

    child = context.Process(target=timed)
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("A contender failed; see above.")
    return seconds.value


def files_for(source, megabytes, folder):
    """The grown file, and one that TRL can take: the same, if it is in OpenAI's shape."""
    mine = folder / f"{source.stem}-{megabytes:g}{source.suffix}"
    rows = chat_data.read_rows(source)
    needs_converting = "messages" not in rows[0]
    other = mine.with_name(f"{mine.stem}-messages.jsonl") if needs_converting else mine
    if not other.exists():
        chat_data.write_rows(mine, chat_data.grown(rows, megabytes))
        if needs_converting:
            chat_data.write_rows(other, map(chat_data.as_messages, chat_data.read_rows(mine)))
    return mine, other


def compare(source, options, model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    if not tokenizer.chat_template:
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
        tokenizer.chat_template = CHATML
    if "tools" in source.name:
        tokenizer.chat_template = chat_data.vendor_template("qwen2_5")
    max_length = 16384 if "airline" in source.name else 2048
    mine, other = files_for(source, options.megabytes, folder)
    contenders = {
        "ours": partial(ours, mine, tokenizer, max_length),
        "slow": partial(ours, mine, tokenizer, max_length, fast=False),
        **{
            n: partial(theirs, other, tokenizer, max_length, processes=n, model=model)
            for n in options.trl_processes
        },
    }
    times = {name: [] for name in [*contenders, "warm"]}
    for turn in range(options.rounds):
        for name, work in contenders.items():
            if name == "ours" or turn < options.slow_rounds:
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    times[name].append(seconds_in_child(work, cache))
                    if name == "ours":
                        times["warm"].append(seconds_in_child(work, cache))
    median = {name: statistics.median(values) for name, values in times.items()}
    best = min(options.trl_processes, key=median.get)
    cells = [f"{median[n]:.2f} s ({median[best] / median[n]:.1f}x)" for n in ("ours", "slow")]
    return [source.name, f"{median[best]:.1f} s ({best})", *cells, f"{median['warm']:.2f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument(
        "--tokenizer", default=chat_data.MODEL, help="One without a template gets ChatML."
    )
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--slow_rounds", type=int, default=3, help="Rounds of the other contenders."
    )
    parser.add_argument("--trl_processes", type=int, nargs="+", default=sorted({1, usable_cores()}))
    parser.add_argument("--folder", type=Path, help="Keeps the grown files between runs.")
    options = parser.parse_args()
    if not options.files and not chat_data.real_folder():
        parser.error("name some chat files, or set DATAMODULES_TEST_DATA")
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    config = transformers.AutoConfig.from_pretrained(
        chat_data.MODEL, num_hidden_layers=1, hidden_size=18, intermediate_size=18
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    print_setting("trl", "datasets", "transformers", "tokenizers", "fastokens")
    with tempfile.TemporaryDirectory() as temporary:
        sources = options.files or sorted(chat_data.real_folder().glob("*.json*"))
        rows = (compare(s, options, model, options.folder or Path(temporary)) for s in sources)
        header = ["File", "TRL (processes)", "Ours", "Ours without fastokens", "Warm start"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
