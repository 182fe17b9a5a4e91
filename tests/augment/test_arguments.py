"""Naming operations in YAML, and the errors for wrong arguments and batches."""

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser

import augment as A
from tests.augment.batches import EVERY_OP, labels, noise


def parser():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--augment", type=list[A.Augmentation], default=[])
    parser.add_argument("--text", type=list[A.TextAugmentation], default=[])
    return parser


def test_yaml_builds_nested_operations():
    config = parser().parse_string(
        """
        augment:
          - TrivialAugment
          - {class_path: augment.Cutout, init_args: {size: 8, fill: [1, 2, 3]}}
          - {class_path: Brightness, init_args: {factor: [0.5, 1]}}
          - class_path: OneOf
            init_args:
              ops: [Mosaic, {class_path: MixUp, init_args: {alpha: 0.4}}]
        text:
          - ReorderSentences
          - {class_path: ReplaceSynonyms, init_args: {table: {big: [large]}}}
        """
    )
    built = parser().instantiate_classes(config)
    assert built.augment == [
        A.TrivialAugment(),
        A.Cutout(8, fill=(1, 2, 3)),
        A.Brightness((0.5, 1)),
        A.OneOf([A.Mosaic(), A.MixUp(0.4)]),
    ]
    assert built.text == [A.ReorderSentences(), A.ReplaceSynonyms({"big": ["large"]})]


def test_every_operation_can_be_named_on_the_command_line_and_printed():
    kinds = {type(op) for op in EVERY_OP} - {A.Compose, A.OneOf} - {A.Cutout}
    flags = [f"--augment+={kind.__name__}" for kind in kinds]
    config = parser().parse_args([*flags, "--augment+=Cutout", "--augment.size=0.25"])
    again = parser().parse_string(parser().dump(config))
    expected = [*(kind() for kind in kinds), A.Cutout(0.25)]
    assert parser().instantiate_classes(again).augment == expected


@pytest.mark.parametrize(
    "build, named",
    [
        (lambda: A.MixUp(0), "alpha"),
        (lambda: A.CutMix(float("nan")), "alpha"),
        (lambda: A.MixUp(num_classes=2.5), "num_classes"),
        (lambda: A.Mosaic(10), "center"),
        (lambda: A.Flip(1.5), "p must"),
        (lambda: A.Cutout(-1), "size"),
        (lambda: A.Cutout(2.5), "size"),
        (lambda: A.Crop((1, 2, 3)), "size"),
        (lambda: A.Crop(padding_mode="wrap"), "padding_mode"),
        (lambda: A.Rotate((10, -10)), "degrees"),
        (lambda: A.Rotate(interpolation="cubic"), "interpolation"),
        (lambda: A.Affine(scale=(0, 1)), "scale"),
        (lambda: A.Affine(translate=4), "translate"),
        (lambda: A.Brightness("high"), "factor"),
        (lambda: A.ColorJitter(contrast=(-1, 1)), "contrast"),
        (lambda: A.TrivialAugment(operations=["blur"]), "operations"),
        (lambda: A.Normalize(0.5, 0), "std"),
        (lambda: A.Normalize(125, 60), "0 to 1 scale"),
        (lambda: A.OneOf([]), "ops"),
        (lambda: A.OneOf([A.Flip()], [1, 2]), "weights"),
        (lambda: A.Compose([A.Flip]), "ops"),
        (lambda: A.Compose([A.Normalize(0.5, 0.5), A.Contrast()]), "before Normalize"),
    ],
)
def test_a_wrong_argument_is_named(build, named):
    with pytest.raises(A.AugmentError, match=named):
        build()


@pytest.mark.parametrize(
    "op, x, y, named",
    [
        (A.Flip(), noise()[0], None, r"x\[None\]"),
        (A.Flip(), noise().numpy(), None, "torch.Tensor"),
        (A.Flip(), noise().long(), None, "int64"),
        (A.Flip(), noise(0), None, "empty"),
        (A.Compose([A.CutMix()]), torch.zeros(2, 32, 32, 3), None, "permute"),
        (A.Crop(30), noise(), None, "does not fit"),
        (A.Crop(padding=13, padding_mode="reflect"), noise(), None, "padding=13"),
        (A.Cutout(fill=0.5), noise(), None, "fill"),
        (A.Cutout(fill=(1, 2)), noise(), None, "fill has 2 values"),
        (A.Normalize([0.5] * 3, 1), noise(channels=1), None, "mean has 3 values"),
        (A.Saturation(), noise(channels=4), None, "1 or 3 channels"),
        (A.Brightness(), noise().float(), None, "from 0 to 1"),
        (A.Brightness(), noise() / 127 - 1, None, "before normalising"),
        (A.MixUp(), noise(), labels(), "needs num_classes"),
        (A.MixUp(num_classes=3), noise(), labels(), "from 0 to 5"),
        (A.MixUp(num_classes=9), noise(), labels() - 1, "from -1 to 4"),
        (A.MixUp(num_classes=9), noise(), labels(5), "6 samples"),
        (A.MixUp(num_classes=9), noise(), labels()[:, None], "1 column"),
        (A.MixUp(num_classes=9), noise(), np.arange(6), "torch.Tensor"),
    ],
)
def test_a_wrong_batch_is_named(op, x, y, named):
    with pytest.raises(A.AugmentError, match=named):
        op(x, y)
