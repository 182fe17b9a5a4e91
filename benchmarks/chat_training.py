"""Loss tokens a second over one epoch of the same chats: the chat recipe beside SFTTrainer.

    python -m benchmarks.chat_training [--chats 16] [--rounds 3]

This is the CPU comparison. `benchmarks.chat_gpu` uses the same contenders on a GPU.
"""

import argparse
import copy
import logging
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial

import lightning as L
import torch
import transformers

from benchmarks import chat_data
from benchmarks.harness import print_setting, print_table
from datamodules import ChatSFTDataModule
from recipes.causal_lm import CausalLM

MAX_LENGTH = 2048
LR = 2e-5


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Setting:
    """One model and one list of chats. Each contender trains for an epoch and returns its seconds.

    The clock runs from the first step's start to the last one's end: preparation is timed apart.
    """

    def __init__(self, model, tokenizer, chats, device):
        self.model, self.tokenizer, self.chats, self.device = model, tokenizer, chats, device
        self.folder = tempfile.TemporaryDirectory()
        batches = self.data(batch_size=8).train_dataloader()
        self.loss_tokens = sum(int((batch["labels"] != -100).sum()) for batch in batches)

    def data(self, **options):
        options |= {"val_split": 0, "cache_dir": self.folder.name}
        return ChatSFTDataModule(self.chats, self.tokenizer, MAX_LENGTH, **options)

    def _fresh_model(self):
        """A copy, since trainers leave hooks and wrappers that would slow the next contender."""
        return copy.deepcopy(self.model).to(self.device).train()

    def recipe(self, batch_size, accumulate=1, precision="bf16-mixed"):
        times = []
        mark = lambda *_: times.append(now(self.device))  # noqa: E731
        trainer = L.Trainer(
            accelerator=self.device,
            devices=1,
            precision=precision,
            max_epochs=1,
            accumulate_grad_batches=accumulate,
            gradient_clip_val=1.0,
            callbacks=L.pytorch.callbacks.LambdaCallback(on_train_start=mark, on_train_end=mark),
            barebones=True,
        )
        module, data = (
            CausalLM(self._fresh_model(), lr=LR),
            self.data(packing=True, batch_size=batch_size),
        )
        # The one-off packing check would weigh far more in this short epoch than in a real one.
        pair = torch.tensor([[0, 1]], device=self.device)
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            module.losses({"input_ids": pair, "labels": pair, "position_ids": pair})
        trainer.fit(module, data)
        return times[1] - times[0]

    def padded_loop(self, batch_size):
        """A bare loop of `model(**batch).loss` over random padded batches on the device."""
        model = self._fresh_model()
        batches = list(self.data(batch_size=batch_size, device=self.device).train_dataloader())
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        start = now(self.device)
        for batch in batches:
            with torch.autocast(self.device, torch.bfloat16):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return now(self.device) - start

    def trl(self, **options):
        import datasets
        import trl

        times, device = [], self.device

        class Clock(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                times.append(now(device))

            on_train_end = on_train_begin

        datasets.disable_progress_bars()
        config = trl.SFTConfig(
            self.folder.name,
            assistant_only_loss=True,
            max_length=MAX_LENGTH,
            num_train_epochs=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        rows = datasets.Dataset.from_list(self.chats)
        trainer = trl.SFTTrainer(
            self._fresh_model(), config, None, rows, None, self.tokenizer, callbacks=[Clock()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.accelerator.free_memory()
        type(trainer.accelerator.state)._reset_state(True)  # Or it refuses another precision.
        return times[1] - times[0]


def compare(setting, contenders, rounds, warm_up=False, budget_seconds=float("inf")):
    """Prints median rates, the contenders taking turns. Those named "Recipe..." are ours."""
    seconds = {name: [] for name in contenders}
    start = time.perf_counter()
    for turn in range(rounds + warm_up):
        if turn > warm_up and (time.perf_counter() - start) * (turn + 1) / turn > budget_seconds:
            break
        for name in list(seconds):
            try:
                seconds[name].append(contenders[name]())
                print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr, flush=True)
            except torch.OutOfMemoryError:
                print(f"{name}: out of memory")
                del seconds[name]
    rates = {n: setting.loss_tokens / statistics.median(s[warm_up:]) for n, s in seconds.items()}
    done = min(map(len, seconds.values())) - warm_up
    best = max(rate for name, rate in rates.items() if name.startswith("Recipe"))
    rows = [(name, f"{rate:,.0f}", f"{best / rate:.2f}x") for name, rate in rates.items()]
    print(f"{setting.loss_tokens:,} loss tokens an epoch, {done} rounds\n")
    print_table(["Contender", "Loss tokens/s", "Best recipe / it"], rows)


def be_quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="Words in the contenders' names.")
    options = parser.parse_args()
    be_quiet()
    print_setting("torch", "transformers", "trl", "lightning")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_data.MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_data.MODEL)
    chats, name = chat_data.training_chats(options.chats)
    print(f"{len(chats)} {name}")
    setting = Setting(model, tokenizer, chats, "cpu")
    tuned = partial(setting.trl, per_device_train_batch_size=1, gradient_checkpointing=False)
    contenders = {
        "Recipe, bf16": partial(setting.recipe, 1, 2),
        "Recipe, float32": partial(setting.recipe, 1, 2, "32-true"),
        "SFTTrainer, defaults": setting.trl,
        "SFTTrainer, one chat a batch, bf16": partial(tuned, gradient_accumulation_steps=8),
        "SFTTrainer, one chat a batch, float32": partial(
            tuned, gradient_accumulation_steps=8, bf16=False
        ),
        "SFTTrainer, packing, bf16": partial(tuned, gradient_accumulation_steps=2, packing=True),
    }
    chosen = {n: c for n, c in contenders.items() if any(word in n for word in options.only)}
    compare(setting, chosen, options.rounds)


if __name__ == "__main__":
    main()
