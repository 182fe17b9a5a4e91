"""From a chat file to the first packed batch, beside TRL's SFTTrainer.

    DATAMODULES_TEST_DATA=... python -m benchmarks.chat_preparation [--megabytes 20] [FILE ...]

Every run is a fresh forked process with an empty cache; libraries and the tokenizer are loaded.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import datasets
import transformers
from trl import SFTConfig, SFTTrainer

from benchmarks import chat_data
from benchmarks.harness import in_a_child, only, print_setting, record, seconds_of, take_turns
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


def cold_seconds(work, folder):
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        return in_a_child(seconds_of, work, cache)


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
    work = f"{options.megabytes:g} MB of {source.stem} to packed batches"
    if options.tokenizer != chat_data.MODEL:
        work += f", {Path(options.tokenizer).name}"
    own = {work: partial(ours, mine, tokenizer, max_length)}
    if options.without_fastokens:
        own[f"{work}, without fastokens"] = partial(own[work], fast=False)
    peers = {
        f"TRL, dataset_num_proc={n}": partial(
            theirs, other, tokenizer, max_length, processes=n, model=model
        )
        for n in options.trl_processes
    }
    contenders = {name: partial(cold_seconds, one, folder) for name, one in (own | peers).items()}
    seconds = take_turns(contenders, options.rounds)
    for name in own:
        record(name, "s", seconds[name], only(seconds, peers))
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        starts = [in_a_child(seconds_of, own[work], cache) for _ in range(2)]
    print(f"A warm start takes {starts[1]:.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument(
        "--tokenizer", default=chat_data.MODEL, help="One without a template gets ChatML."
    )
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without_fastokens", action="store_true", help="Time that as well.")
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
        for source in sources:
            compare(source, options, model, options.folder or Path(temporary))


if __name__ == "__main__":
    main()
