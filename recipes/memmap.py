"""Train an MLP on arrays: `python recipes/memmap.py fit --data.data x.npy --data.labels y.npy`."""

from pathlib import Path

from datamodules import MemmapDataModule
from recipes.command_line.cli import run
from recipes.mlp import MLP

if __name__ == "__main__":
    run(MLP, MemmapDataModule, Path(__file__).with_suffix(".yaml"), use_newest_checkpoint=True)
