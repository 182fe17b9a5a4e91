"""Train an MLP on arrays: `python recipes/memmap.py fit --data.data x.npy --data.labels y.npy`."""

from datamodules import MemmapDataModule
from recipes.command_line.cli import run
from recipes.mlp import MLP

if __name__ == "__main__":
    run(MLP, MemmapDataModule, __file__)
