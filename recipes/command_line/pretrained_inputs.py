"""Gives a pretrained image model the normalisation and the evaluation crop that it knows."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules.images.finish import check_normalize
from recipes.command_line.checkpoints import Checkpoint
from recipes.command_line.overrides import CommandLineOverrides

# The data's arguments that follow the model unless the user chooses them, with their defaults.
FOLLOWS_MODEL = {"normalize": "dataset", "crop_pct": None, "interpolation": None}


def adapt_data(
    data: Any, model: Any, typed: CommandLineOverrides, checkpoint: Checkpoint | None
) -> None:
    """Set the arguments in `FOLLOWS_MODEL` that the user has left open."""
    given = getattr(data, "given_arguments", {"normalize": getattr(data, "normalize", None)})
    left_open = {name for name in FOLLOWS_MODEL if name in given and _is_open(name, given, typed)}
    scale = getattr(model, "pretrained_scale", None)
    if scale and "normalize" in left_open:
        if checkpoint:
            data.normalize = checkpoint.data_arguments.get("normalize", "dataset")
        else:
            data.normalize = check_normalize(scale)
            rank_zero_info(f"Normalising as the pretrained model expects: mean and std {scale}")
    # A checkpoint has an evaluation crop of its own, and so has the user's transform.
    if checkpoint or given.get("eval_transform") is not None:
        return
    view = dict(getattr(model, "pretrained_view", {}))
    if view and getattr(data, "resize", "crop") != "crop":  # The whole image counts.
        view.pop("crop_pct", None)
    for name, value in view.items():
        if name in left_open:
            setattr(data, name, value)
            rank_zero_info(f"As the pretrained model expects: {name} {value}")


def _is_open(name: str, given: dict[str, Any], typed: CommandLineOverrides) -> bool:
    if given[name] is not None and f"data.{name}" in typed.chosen:
        return False
    if given[name] is not None and f"data.{name}" in typed.recorded:
        # What an earlier run used is repeated, unless it was meant for another network.
        return "model.network" in typed.values.keys() - typed.recorded
    return given[name] == FOLLOWS_MODEL[name]
