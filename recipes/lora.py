"""LoRA through peft, and embeddings for the tokens that a chat template brings."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any, TypedDict

import torch
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common.extras import import_extra
from datamodules.errors import DataError

ADAPTER_CONFIG = "adapter_config.json"
# Beside an adapter, this file holds the fingerprint of the weights that it was trained on.
BASE_FINGERPRINT = "base_fingerprint.txt"
_SECOND_COPY_OF_TIED_ROWS = (
    r"Found unexpected adapter keys: \['[\w.]+trainable_tokens_delta'\] while"
)
# The model's config keeps them under this name, so that a saved model is not initialised again.
_ADDED = "added_token_ids"


def is_adapted(model: Any) -> bool:
    return hasattr(model, "merge_and_unload")


def with_lora(model: Any, rank: int, alpha: int, dropout: float, targets: Any) -> Any:
    peft = import_extra("peft", "lora_rank")
    settings = {"lora_alpha": alpha, "lora_dropout": dropout, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(r=rank, target_modules=targets or "all-linear", **settings)
    return peft.get_peft_model(model, config)


def base_of_adapter(name: str | None) -> str | None:
    """The model that an adapter was trained on; None if `name` is not an adapter's folder."""
    if name is None or not (path := Path(name).expanduser() / ADAPTER_CONFIG).is_file():
        return None
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError):
        base = None
    if not base:
        raise DataError(f"{path} names no base model. Give that as model, and {name} as adapter.")
    return base


def with_saved_adapter(model: Any, name: str, base_fingerprint: str | None) -> Any:
    """The model with an adapter from a folder or the Hub, ready to be trained further."""
    peft, name = import_extra("peft", "adapter"), os.path.expanduser(name)
    try:
        config = peft.PeftConfig.from_pretrained(name)
        grow_vocabulary(model, max(_rows_in(config), default=-1) + 1)
        with warnings.catch_warnings():
            # peft saves the trained rows of tied embeddings twice, and then needs only one copy.
            warnings.filterwarnings("ignore", _SECOND_COPY_OF_TIED_ROWS)
            adapted = peft.PeftModel.from_pretrained(model, name, is_trainable=True, config=config)
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(f"adapter {name!r} cannot be put on this model: {error!s:.500}") from None
    _check_base(model, name, config.base_model_name_or_path, base_fingerprint)
    return adapted


def _check_base(model: Any, adapter: str, its_base: str | None, fingerprint: str | None) -> None:
    """An adapter fits any model of the same shape, but is right only on its own."""
    from transformers.utils import cached_file

    try:
        file = cached_file(adapter, BASE_FINGERPRINT)
    except OSError:
        file = None
    if file and Path(file).read_text(encoding="utf-8").strip() != fingerprint:
        raise DataError(
            f"adapter {adapter!r} was trained on other weights than this model has: those that "
            f"{its_base!r} had then. Give that model. To try the adapter on this one all the same, "
            f"delete {BASE_FINGERPRINT} from a copy of its folder."
        )
    name = model.name_or_path
    if not file and its_base and Path(its_base).name != Path(name).name:
        rank_zero_warn(
            f"adapter {adapter!r} was trained on {its_base!r}, but is put on {name!r}. It gives "
            "the results that it was trained for only if those two have the same weights."
        )


def vocabulary_size(model: Any) -> int:
    embeddings = model.get_input_embeddings()
    return getattr(embeddings, "num_embeddings", None) or embeddings.weight.shape[0]


def grow_vocabulary(model: Any, size: int) -> None:
    """Gives a model without adapters at least so many embeddings. The new ones are zero."""
    before = vocabulary_size(model)
    if size > before:
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter.data[before:] = 0


def trained_rows(model: Any) -> list[int]:
    """The tokens whose embeddings are trained along with the adapter."""
    return _rows_in(model.active_peft_config) if is_adapted(model) else []


def _rows_in(config: Any) -> list[int]:
    rows = getattr(config, "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, dict) else rows)


# New tokens.


class NewTokens(TypedDict):
    """What was changed in a model's embeddings, in plain values that a checkpoint can hold.

    Attributes:
        pieces: For each added token, the tokens whose mean it starts as.
        trained: Under LoRA, the tokens whose embeddings are trained.
    """

    pieces: dict[int, list[int]]
    trained: list[int]


def tokens_for(model: Any, data: Any, so_far: NewTokens) -> NewTokens:
    """What the model needs, beyond what it has had `so_far`, to learn this DataModule's chats."""
    added = dict(getattr(data, "added_token_pieces", {}))
    if added and data.tokenizer.eos_token_id is not None:
        # As the mean of its pieces, a stop token would long lose to those very pieces.
        for stop in added.keys() & set(data.stop_token_ids):
            added[stop] = [data.tokenizer.eos_token_id]
    trained = trained_rows(model)
    if is_adapted(model) and getattr(data, "chat_templates", None):
        wanted = list(added)
        # A base model may have the markers in its vocabulary without ever having seen them.
        if not set(data.stop_token_ids[:1]) <= set(stop_tokens_of(model)):
            wanted += [*data.marker_token_ids, *data.stop_token_ids]
        trained = list(dict.fromkeys([*trained, *wanted]))
    return {"pieces": so_far["pieces"] | added, "trained": trained}


def with_tokens(model: Any, tokens: NewTokens) -> Any:
    """The model with these embeddings. Each added token starts as the mean of its pieces."""
    known = getattr(model.config, _ADDED, [])
    missing = {token: pieces for token, pieces in tokens["pieces"].items() if token not in known}
    if not missing and tokens["trained"] == trained_rows(model):
        return model
    # An adapter is taken off while the embeddings change.
    config = copy.deepcopy(model.active_peft_config) if is_adapted(model) else None
    learned = {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    base = model if config is None else model.unload()
    if missing:
        grow_vocabulary(base, max(missing) + 1)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            for parameter in layer.parameters():
                for token, pieces in missing.items():
                    parameter.data[token] = parameter.data[pieces].mean(0)
        setattr(base.config, _ADDED, [*known, *missing])
    if config is None:
        return base
    names = {module: name for name, module in base.named_modules()}
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    layers = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    rows = {names[layer]: list(tokens["trained"]) for layer in layers}
    config.trainable_token_indices = rows if tokens["trained"] else None
    with torch.random.fork_rng([]):
        model = import_extra("peft", "LoRA").get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if name in learned:  # Any rows that it trained before come first.
            parameter.data[: len(learned[name])] = learned[name]
    return model


def stop_tokens_of(model: Any) -> list[int]:
    """The tokens at which the model's `generate` stops by itself."""
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())
