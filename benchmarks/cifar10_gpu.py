"""CIFAR-10 on a GPU: the loader alone, and the 94% recipe through `Trainer.fit`.

python -m benchmarks.cifar10_gpu DATA_DIR
"""

import argparse
import contextlib
import io
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import recipes
from benchmarks.harness import epoch_of, median_rates, print_setting, print_table
from datamodules import CIFAR10DataModule
from recipes.command_line.cli import RecipeCLI

CONFIGS = Path(recipes.__file__).parent
LOADERS = {
    "batch 512": {"batch_size": 512},
    "batch 512, channels last": {"batch_size": 512, "channels_last": True},
    "batch 2,000, channels last": {"batch_size": 2000, "channels_last": True},
    "batch 512, mixup and cutmix": {"batch_size": 512, "mixup": 0.2, "cutmix": 1.0},
}


class TimedCLI(RecipeCLI):
    def fit(self, **arguments):
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.trainer.fit(**arguments)
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - start


def loaders(data_dir):
    def synchronised(settings):
        data = CIFAR10DataModule(data_dir, val_split=0, device="cuda", **settings)
        epoch = epoch_of(data.train_dataloader())
        return lambda: (epoch(), torch.cuda.synchronize())[0]

    rates = median_rates({name: synchronised(given) for name, given in LOADERS.items()}, rounds=15)
    print_table(["CIFAR-10 loader", "Images/s"], [[name, f"{r:,.0f}"] for name, r in rates.items()])


def one_run(data_dir, seed):
    """Seconds in `Trainer.fit`, and test accuracy with and without test-time augmentation."""
    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
        args = ["fit", f"--config={CONFIGS / 'cifar10_94.yaml'}", f"--data.data_dir={data_dir}"]
        args += [f"--seed_everything={seed}", f"--trainer.default_root_dir={logs}"]
        cli = TimedCLI(recipes.ImageClassifier, CIFAR10DataModule, CONFIGS / "cifar10.yaml", args)
        accuracies = []
        for tta in (cli.model.tta, "none"):
            cli.model.tta = tta
            accuracies.append(cli.trainer.test(cli.model, cli.datamodule)[0]["test_accuracy"])
    return cli.seconds, *accuracies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    del sys.argv[1:]
    logging.disable(logging.INFO)
    print(torch.cuda.get_device_name())
    print_setting("torch", "lightning")
    loaders(options.data_dir)
    warm_up, *runs = (one_run(options.data_dir, seed) for seed in range(options.runs + 1))
    named = {"warm-up": warm_up, **{f"seed {seed}": run for seed, run in enumerate(runs, 1)}}
    named["median"] = [statistics.median(column) for column in zip(*runs, strict=True)]
    print_table(
        ["94% recipe", "Trainer.fit, s", "Test accuracy", "Without test-time augmentation"],
        [[name, f"{s:.2f}", f"{a:.2%}", f"{b:.2%}"] for name, (s, a, b) in named.items()],
    )


if __name__ == "__main__":
    main()
