"""Train on CIFAR-10: `python recipes/cifar10.py fit`, and then `python recipes/cifar10.py test`."""

from pathlib import Path

from datamodules import CIFAR10DataModule
from recipes.command_line.cli import run
from recipes.image_classifier import ImageClassifier

if __name__ == "__main__":
    defaults = Path(__file__).with_suffix(".yaml")
    run(ImageClassifier, CIFAR10DataModule, defaults, use_newest_checkpoint=True)
