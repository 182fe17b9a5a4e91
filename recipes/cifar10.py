"""Train on CIFAR-10: `python recipes/cifar10.py fit`, and then `python recipes/cifar10.py test`."""

from datamodules import CIFAR10DataModule
from recipes.command_line.cli import run
from recipes.image_classifier import ImageClassifier

if __name__ == "__main__":
    run(ImageClassifier, CIFAR10DataModule, __file__)
