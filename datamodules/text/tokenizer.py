"""Loads Hugging Face tokenizers, and tells them apart for the cache."""

import json
import os
from typing import Any

import xxhash

from datamodules.errors import DataError


def load_tokenizer(tokenizer: Any) -> Any:
    """Loads a tokenizer by Hub name or folder. An object is returned as it is, never changed."""
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(os.path.expanduser(tokenizer))
        except (OSError, ValueError) as error:
            raise DataError(
                f"The tokenizer {os.fspath(tokenizer)!r} cannot be loaded. Give a model's Hub name "
                f"or a folder written by save_pretrained. The cause: {error}"
            ) from None
    if not hasattr(tokenizer, "special_tokens_map"):
        raise DataError(
            "tokenizer must be a Hub name, a folder or a transformers tokenizer, not a "
            f"{type(tokenizer).__name__}."
        )
    return tokenizer


def is_processor(value: Any) -> bool:
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def load_tokenizer_or_processor(given: Any) -> Any:
    """As `load_tokenizer`, but a vision-language model gives its processor."""
    if is_processor(given):
        return given
    tokenizer = load_tokenizer(given)
    if tokenizer is given:
        return tokenizer
    # Looking for a processor takes a second, so only a tokenizer that hints at one pays for it.
    hints = tokenizer.init_kwargs.get("processor_class") or "image" in str(tokenizer.chat_template)
    if not hints:
        return tokenizer
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(os.path.expanduser(given))
    except (OSError, ValueError, ImportError):  # Text needs none, and pictures are then an error.
        return tokenizer
    return processor if is_processor(processor) else tokenizer


def backend_json(tokenizer: Any) -> str | None:
    """The tokenizer as the `tokenizers` library saves it; None for one written in Python."""
    try:
        return tokenizer.backend_tokenizer.to_str()
    except Exception:  # It has no backend, or Python parts, for which a bare Exception is raised.
        return None


def tokenizer_fingerprint(tokenizer: Any, saved: str | None = None) -> str:
    """A digest that changes whenever the tokenizer could give other ids.

    `saved` is its `backend_json`, if the caller has that already.
    """
    saved = saved or backend_json(tokenizer)
    if saved is None:
        rules = f"{type(tokenizer).__name__} {sorted(tokenizer.get_vocab().items())}"
    else:
        # Truncation and padding come first, and change with each call of the tokenizer.
        rules = saved[saved.index('"added_tokens"') :]
    named = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
    return xxhash.xxh3_128_hexdigest((rules + named).encode())


def padding_id(tokenizer: Any) -> int:
    """The id to pad with. Any will do, since padding is known by position and has no loss."""
    ids = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token_id for token_id in ids if token_id is not None), 0)
