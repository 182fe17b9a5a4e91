"""Starts a model from trained weights, and tells weights apart."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import xxhash
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn
from torch import Tensor, nn

from datamodules.common.plain_text import printable, some
from datamodules.errors import DataError
from recipes.checkpoints import Checkpoint

_SAMPLED_VALUES = 4096
_BATCH_NORM_MOMENTUM = 0.1


class ClassLayer(NamedTuple):
    """A layer with outputs for each class. A model lists its own in `class_layers()`.

    Attributes:
        before: How many further classes come first, such as a detector's background.
        after: How many come last.
        groups: How often the outputs of all classes are repeated, such as once for each anchor.
    """

    layer: Any
    before: int = 0
    after: int = 0
    groups: int = 1


def start_from(checkpoint: Checkpoint, model: Any, data: Any) -> None:
    """Gives the model the checkpoint's weights that fit it, and says which stay new.

    Classes are matched by name, so each known one keeps its rows of the model's class layers.
    """
    saved = {_without_average(name): tensor for name, tensor in checkpoint.weights(model).items()}
    old = _outputs(checkpoint.data_state.get("facts", {}))
    new = _outputs(getattr(data, "model_metadata", {}))
    layers = {}
    has_other_classes = bool(checkpoint.data_state) and old != new
    if has_other_classes and hasattr(model, "class_layers"):
        names = {module: name for name, module in model.named_modules()}
        layers = {names[head.layer]: head for head in model.class_layers()}
    elif has_other_classes:
        rank_zero_warn(
            "The classes are not the checkpoint's, and the model has no class_layers() that would "
            "match them by name. Outputs of the same shape keep their order."
        )
    state, fresh = model.state_dict(), []
    for name, own in state.items():
        found = saved.get(_without_average(name))
        head = layers.get(_without_average(name).rpartition(".")[0])
        if found is not None and head and found.shape[1:] == own.shape[1:]:
            state[name] = _with_known_rows(own, found, head, old, new)
        elif found is not None and found.shape == own.shape:
            state[name] = found
        else:
            fresh.append(name)
    if 2 * len(fresh) > len(state):
        raise DataError(
            f"init_from {checkpoint.location} has only {len(state) - len(fresh):,} of this model's "
            f"{len(state):,} tensors, and lacks {some(fresh, 3)}. Give the model the arguments "
            "that the checkpoint's had."
        )
    model.load_state_dict(state)
    lines = [f"Starting from the weights of {checkpoint.location}"]
    if fresh:
        lines.append(f"New weights: {some(fresh, 10)}")
    if layers and (added := [name for name in new if name not in old]):
        lines.append(f"New weights for {some(added, 10)} in {some(layers)}")
    rank_zero_only(print)("\n".join(map(printable, lines)))


def _outputs(metadata: dict[str, Any]) -> list[str]:
    return list(map(str, metadata.get("target_names") or metadata.get("classes") or ()))


def _without_average(name: str) -> str:
    """A moving average is what was evaluated. It comes later in the state, so it counts."""
    return name.replace("average.module.", "net.", 1) if name.startswith("average.") else name


def _with_known_rows(
    own: Tensor, saved: Tensor, head: ClassLayer, old: list[str], new: list[str]
) -> Tensor:
    before, after = list(range(head.before)), list(range(-head.after, 0))
    old_rows = {key: row for row, key in enumerate([*before, *old, *after])}
    keys = [*before, *new, *after]
    if not (old and new) or len(saved) * len(keys) != len(own) * len(old_rows):
        return own
    rows = own.clone().unflatten(0, (head.groups, len(keys), -1))
    source = saved.unflatten(0, (head.groups, len(old_rows), -1))
    for row, key in enumerate(keys):
        if key in old_rows:
            rows[:, row] = source[:, old_rows[key]]
    return rows.flatten(0, 2)


def torchvision_model(name: str, **arguments: Any) -> nn.Module:
    from torchvision import models

    try:
        network = models.get_model(name, **arguments)
    except OSError as error:
        raise DataError(f"The weights of {name} cannot be downloaded ({error}).") from None
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):  # MobileNet's own lags hundreds of steps behind.
            module.momentum = _BATCH_NORM_MOMENTUM
    return network


def transformers_model(loader: Any, name: str, pretrained: bool, settings: dict[str, Any]) -> Any:
    """The model of a Hub name or a folder, by one of transformers' `AutoModel` classes."""
    from transformers import AutoConfig

    options = {"trust_remote_code": False, "dtype": torch.float32}
    try:
        config = AutoConfig.from_pretrained(name, **settings | options)
        if not pretrained:
            return loader.from_config(config, **options)
        model = loader.from_pretrained(name, config=config, ignore_mismatched_sizes=True, **options)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{name!r} is none of the recipe's own networks, and transformers cannot load it: "
            f"{error!s:.300}"
        ) from None
    return model.train()


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        if not tensor.is_meta:
            flat = tensor.detach().cpu().contiguous().view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint_of(model: nn.Module) -> str:
    """A quick digest of a part of each weight. Loading a model in bfloat16 does not change it."""
    return digest_of(p.flatten()[:_SAMPLED_VALUES].bfloat16() for p in model.parameters())
