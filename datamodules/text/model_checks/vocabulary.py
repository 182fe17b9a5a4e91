"""Finds out whether a model has embeddings for the tokens that were added for its template."""

from collections.abc import Sequence

from torch import nn

from datamodules.errors import DataError
from datamodules.text.model_checks.calls import language_models


def refuse_small_embeddings(module: nn.Module, ids: Sequence[int], tokens: Sequence[str]) -> None:
    """One model that fits is enough, since another may be a judge with a tokenizer of its own."""
    configs = [model.config.get_text_config() for model in language_models(module)]
    sizes = [config.vocab_size for config in configs if hasattr(config, "vocab_size")]
    if ids and sizes and max(sizes) <= max(ids):
        raise DataError(
            f"The chat template's markers {', '.join(tokens)} were added to dm.tokenizer, but the "
            f"model has only {max(sizes):,} embeddings. Call "
            "model.resize_token_embeddings(len(dm.tokenizer)), and under LoRA also train the rows "
            "dm.added_token_ids. Or pass add_tokens=False, to keep the markers as plain text."
        )
