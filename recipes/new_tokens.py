"""Gives a model embeddings for the tokens that a chat template brings, and has them trained."""

from typing import Any, TypedDict

from recipes import lora

# The model's config keeps them under this name, so that a saved model is not initialised again.
_ADDED = "added_token_ids"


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
    trained = lora.trained_rows(model)
    if lora.is_adapted(model) and getattr(data, "chat_templates", None):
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
    if not missing and tokens["trained"] == lora.trained_rows(model):
        return model
    adapter = lora.Detached(model) if lora.is_adapted(model) else None
    base = adapter.base if adapter else model
    if missing:
        lora.grow_vocabulary(base, max(missing) + 1)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            for parameter in layer.parameters():
                for token, pieces in missing.items():
                    parameter.data[token] = parameter.data[pieces].mean(0)
        setattr(base.config, _ADDED, [*known, *missing])
    return adapter.attach(tokens["trained"]) if adapter else base


def stop_tokens_of(model: Any) -> list[int]:
    """The tokens at which the model's `generate` stops by itself."""
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if stops is None:
        return []
    return list(stops) if isinstance(stops, list) else [stops]
