"""`datamodules export`: an image classifier's checkpoint as a folder that timm loads by itself."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.images.crops.views import DEFAULT_VIEW
from datamodules.images.pipeline import image_shape
from datamodules.preparing.restored import Restored
from recipes.checkpoints import Checkpoint, newest_checkpoint
from recipes.image_classifier import RESIZE_OF_CROP_MODE, SMALL, ImageClassifier

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
# The part of the config that timm does not read. It also marks the folder as an export.
_OWN_KEY = "datamodules"
_CROP_MODES = {resize: mode for mode, resize in RESIZE_OF_CROP_MODE.items()}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("datamodules export", description=__doc__)
    parser.add_argument("--ckpt_path", help="by default the newest one of an image folder")
    parser.add_argument("--out", default="exported", help="the folder to write")
    options = parser.parse_args(argv)
    path, folder = options.ckpt_path, Path(options.out).expanduser()
    checkpoint = Checkpoint(path) if path else newest_checkpoint(Path(), "ImageFolderDataModule")
    if checkpoint is None:
        raise DataError("There is no checkpoint under lightning_logs/. Name one with --ckpt_path.")
    export(checkpoint, folder)
    print(f"Exported {printable(checkpoint.path)}. To load it:")
    print(f"  timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")


def export(checkpoint: Checkpoint, folder: Path) -> None:
    from safetensors.torch import save_file

    model, data = _model(checkpoint), _data(checkpoint)
    is_export = False
    with suppress(OSError, ValueError, TypeError):
        is_export = _OWN_KEY in json.loads((folder / _CONFIG).read_bytes())
    config_path, weights_path = (
        claim_file("out", folder / name, lambda _: is_export, [checkpoint.path])
        for name in (_CONFIG, _WEIGHTS)
    )
    network = model.evaluated_net
    if model.regresses:
        _fold_in_scale(network, model.target_center, model.target_scale)
    config_path.write_text(json.dumps(_config(model, data), indent=2) + "\n")
    weights = {name: value.contiguous().clone() for name, value in network.state_dict().items()}
    save_file(weights, weights_path)


def _model(checkpoint: Checkpoint) -> ImageClassifier:
    arguments = checkpoint.model_arguments
    is_other_class = checkpoint.classes["model"].rpartition(".")[2] not in ("", "ImageClassifier")
    if is_other_class or arguments.get("network", SMALL) == SMALL or checkpoint.path.is_dir():
        raise DataError(
            f"{checkpoint.path} is no checkpoint file of an ImageClassifier with a timm network, "
            "so timm could not build its model. Train with --model.network, such as resnet18."
        )
    model = ImageClassifier(**arguments)
    model.load_state_dict(checkpoint.content["state_dict"])
    return model.eval()


def _data(checkpoint: Checkpoint) -> Restored:
    if "image_size" not in checkpoint.data_state.get("facts", ()):
        raise DataError(f"{checkpoint.path} was not trained on a DataModule of images.")
    data = Restored.from_state(checkpoint.data_state)
    if data.settings.get("eval_transform") is not None:
        raise DataError(
            f"{checkpoint.path} was evaluated through an eval_transform, which timm's config "
            "cannot describe. Train with image_size, crop_pct and interpolation in its place."
        )
    if "band_ranges" in data.statistics:
        rank_zero_warn(
            "timm's transform cannot read images at full depth. Scale each band from 0 to 1 by "
            f"band_ranges in {_CONFIG}, or use the DataModule's preprocess."
        )
    if data.metadata.get("resize") == "pad":
        rank_zero_warn('resize="pad" adds black bars, but timm\'s transform adds the mean colour.')
    return data


def _config(model: ImageClassifier, data: Restored) -> dict[str, Any]:
    metadata: dict[str, Any] = {"resize": "crop", **DEFAULT_VIEW, **data.metadata}
    original: Any = model.net.pretrained_cfg
    shape = image_shape(metadata)
    view = {
        "input_size": shape,
        "interpolation": metadata["interpolation"],
        "crop_pct": metadata["crop_pct"],
        "crop_mode": _CROP_MODES[metadata["resize"]],
        "mean": data.statistics["mean"],
        "std": data.statistics["std"],
    }
    layers = {key: original.get(key) for key in ("first_conv", "classifier", "fixed_input_size")}
    return {
        "architecture": original["architecture"],
        "num_classes": model.num_classes,
        "label_names": list(map(str, metadata.get("target_names") or metadata["classes"])),
        "model_args": {"in_chans": shape[0]},
        "pretrained_cfg": {**view, **layers, "num_classes": model.num_classes},
        _OWN_KEY: {
            "task": "regression" if model.regresses else "classification",
            "multi_label": model.multi_label,
            "value_range": metadata.get("value_range") or data.statistics.get("value_range"),
            "band_ranges": data.statistics.get("band_ranges"),
        },
    }


@torch.no_grad()
def _fold_in_scale(network: Any, center: Tensor, scale: Tensor) -> None:
    """Make the last layer give the targets in their own units."""
    found = network.get_classifier()
    for head in found if isinstance(found, tuple) else [found]:  # Distilled models average two.
        if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None:
            raise DataError(
                f"The network ends in a {type(head).__name__} that cannot take the targets' scale. "
                "Train another timm network, such as resnet18."
            )
        head.weight *= scale.reshape(-1, *[1] * (head.weight.ndim - 1))
        head.bias.mul_(scale).add_(center)
