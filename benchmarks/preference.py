"""Preference pairs beside TRL's DPOTrainer: from a file to the first batch, and two epochs of DPO.

    DATAMODULES_TEST_DATA=... python -m benchmarks.preference [--megabytes 8] [--pairs 4]

By default a small Llama with random weights is trained. Its vocabulary is small too, so that the
output layer has about the share of the work that it has in a real model. `--model` names another.
"""

import argparse
import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import datasets
import lightning as L
import torch
import transformers
import trl

from benchmarks import chat_data
from benchmarks.chat_training import be_quiet
from benchmarks.harness import print_setting, record, seconds_of, take_turns
from datamodules import PreferenceDataModule
from datamodules.loading.machine import usable_cores
from recipes.preference_lm import DPO

MAX_LENGTH, PAIRS_IN_A_STEP, EPOCHS = 2048, 4, 2
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def real_pairs():
    """LLaMA-Factory's pairs in TRL's shape, without copies."""
    path = Path(os.environ["DATAMODULES_TEST_DATA"], "preference", "dpo_en_demo.json")

    def messages(turns):
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]

    pairs = [
        {
            "prompt": messages(row["conversations"]),
            "chosen": messages([row["chosen"]]),
            "rejected": messages([row["rejected"]]),
        }
        for row in json.loads(path.read_bytes())
    ]
    return list({json.dumps(pair): pair for pair in pairs}.values())


def write_grown(pairs, path, megabytes):
    """The pairs again and again, each copy with a prompt of its own."""
    count = 0
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            pair = pairs[count % len(pairs)]
            first, *rest = pair["prompt"]
            prompt = [first | {"content": f"{count}. {first['content']}"}, *rest]
            file.write(json.dumps(pair | {"prompt": prompt}) + "\n")
            count += 1


def save_small_llama(pairs, tokenizer, folder):
    texts = [message["content"] for pair in pairs for side in pair.values() for message in side]
    tokenizer = tokenizer.train_new_from_iterator(texts, 4096, show_progress=False)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **heads)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trl_trainer(model, tokenizer, rows, folder, **options):
    usual = {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = trl.DPOConfig(folder, max_length=MAX_LENGTH, **usual, **options)
    trainer = trl.DPOTrainer(model, None, config, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def our_first_batch(path, tokenizer, folder):
    data = PreferenceDataModule(path, tokenizer, MAX_LENGTH, packing=True, cache_dir=folder)
    data.setup("fit")
    next(iter(data.train_dataloader()))


def trl_first_batch(path, tokenizer, model, processes, folder):
    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=folder)
    trainer = trl_trainer(model, tokenizer, rows, folder, dataset_num_proc=processes, bf16=False)
    next(iter(trainer.get_train_dataloader()))


def our_epochs(pairs, model, tokenizer, is_mixed, batch_size, folder):
    options = {"packing": True, "batch_size": batch_size, "val_split": 0, "cache_dir": folder}
    trainer = L.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if is_mixed else "32-true",
        max_epochs=EPOCHS,
        accumulate_grad_batches=PAIRS_IN_A_STEP // batch_size,
        gradient_clip_val=1.0,
        barebones=True,
    )
    trainer.fit(DPO(model), PreferenceDataModule(pairs, tokenizer, MAX_LENGTH, **options))


def trl_epochs(pairs, model, tokenizer, is_mixed, batch_size, folder):
    trainer = trl_trainer(
        model,
        tokenizer,
        datasets.Dataset.from_list(pairs),
        folder,
        bf16=is_mixed,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=PAIRS_IN_A_STEP // batch_size,
        gradient_checkpointing=False,
        precompute_ref_log_probs=True,
    )
    trainer.train()
    type(trainer.accelerator.state)._reset_state(True)  # Or it refuses another precision.


def sample_seconds(contenders, rounds):
    """The contenders take turns, and each gets an empty folder for its cache."""

    def cold_seconds(work):
        with tempfile.TemporaryDirectory() as folder:
            return seconds_of(work, folder)

    timed = {name: partial(cold_seconds, work) for name, work in contenders.items()}
    return take_turns(timed, rounds)


def compare_preparing(pairs, tokenizer, model, folder, megabytes, rounds):
    def contenders(path):
        found = {"PreferenceDataModule": partial(our_first_batch, path, tokenizer)}
        for count in sorted({1, usable_cores()}):
            processes = count if count > 1 else None
            work = partial(trl_first_batch, path, tokenizer, model, processes)
            found[f"DPOTrainer, dataset_num_proc={processes}"] = work
        return found

    write_grown(pairs, folder / "warm-up.jsonl", 0.1)
    sample_seconds(contenders(folder / "warm-up.jsonl"), rounds=1)
    write_grown(pairs, folder / "pairs.jsonl", megabytes)
    seconds = sample_seconds(contenders(folder / "pairs.jsonl"), rounds)
    work = f"{megabytes:g} MB of preference pairs to packed batches"
    record(work, "s", seconds.pop("PreferenceDataModule"), seconds)


def compare_training(pairs, model, count, is_mixed, rounds):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def contenders(some):
        given = some, model, tokenizer, is_mixed
        return {
            "Recipe, 1 pair a batch": partial(our_epochs, *given, 1),
            "Recipe, 4 pairs a batch": partial(our_epochs, *given, 4),
            "DPOTrainer, 1 pair a batch": partial(trl_epochs, *given, 1),
            "DPOTrainer, 4 pairs a batch": partial(trl_epochs, *given, 4),
        }

    by_size = sorted(pairs, key=lambda pair: len(json.dumps(pair)))
    sample_seconds(contenders(by_size[:1]), rounds=1)
    typical = [by_size[(2 * at + 1) * len(pairs) // (2 * count)] for at in range(count)]
    precision = "bf16-mixed" if is_mixed else "float32"
    seconds = sample_seconds(contenders(typical), rounds)
    own = [seconds.pop(name) for name in list(seconds) if name.startswith("Recipe")]
    work = f"{EPOCHS} epochs of DPO on {count} pairs, {precision}"
    record(work, "s", min(own, key=statistics.median), seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=8, help="0 skips preparing.")
    parser.add_argument("--pairs", type=int, default=4, help="0 skips training.")
    parser.add_argument("--model", help="A Hub name or folder, in place of the small Llama.")
    parser.add_argument("--bf16", action="store_true", help="Mixed precision, if the CPU has it.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    be_quiet()
    datasets.disable_progress_bars()
    os.environ["TQDM_DISABLE"] = "1"
    print_setting("torch", "transformers", "trl", "lightning")
    pairs, tokenizer = real_pairs(), transformers.AutoTokenizer.from_pretrained(chat_data.MODEL)
    with tempfile.TemporaryDirectory() as name:
        small = save_small_llama(pairs, tokenizer, Path(name, "model"))
        if options.megabytes:
            compare_preparing(
                pairs, tokenizer, small, Path(name), options.megabytes, options.rounds
            )
        if options.pairs:
            model = options.model or small
            compare_training(pairs, model, options.pairs, options.bf16, options.rounds)


if __name__ == "__main__":
    main()
