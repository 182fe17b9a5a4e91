"""Loads Hugging Face language models, and saves them ready for `from_pretrained`."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.errors import DataError
from datamodules.text.chat.templates.rendering import with_defaults
from datamodules.text.tokenizer import load_tokenizer
from recipes import output_folder
from recipes.lora import BASE_FINGERPRINT, is_adapted
from recipes.new_tokens import stop_tokens_of

_USUAL_TEXT = "It is the end of the day."


def load_model(name: str | None, from_config: bool, settings: dict[str, Any], dtype: str) -> Any:
    """A model with its trained weights or, `from_config`, random ones."""
    from transformers import AutoConfig

    if name is None and "model_type" not in settings:
        raise DataError("Name a model, or give a config with a model_type such as 'llama'.")
    try:
        if name is None:
            config = AutoConfig.for_model(**settings)
        else:
            config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **settings)
            if unknown := sorted(unused.keys() & settings.keys()):
                raise DataError(f"config names {', '.join(unknown)}, which the model lacks.")
        loader = _loader_for(config)
        if name is None or from_config:
            return loader.from_config(config, dtype=getattr(torch, dtype))
        return loader.from_pretrained(name, config=config, dtype=getattr(torch, dtype))
    except (OSError, ValueError) as error:
        what = name or settings["model_type"]
        raise DataError(f"{what!r} cannot be loaded as a causal language model: {error}") from None


def _loader_for(config: Any) -> Any:
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if hasattr(config, "vision_config") and not is_causal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def warn_of_other_tokenizer(model: Any, tokenizer: Any) -> None:
    """Another model's ids fit the embeddings, but mean other words to them."""
    name = getattr(model, "name_or_path", "")
    if not name or getattr(tokenizer, "name_or_path", name) == name:
        return
    try:
        own = load_tokenizer(name)
    except DataError:
        return
    if len(own) == len(own.added_tokens_decoder):  # A folder without one gives an empty tokenizer.
        return
    expected, found = (t.encode(_USUAL_TEXT, add_special_tokens=False) for t in (own, tokenizer))
    if found != expected:
        rank_zero_warn(
            f"The data's tokenizer gives other ids than that of {name}, so the model would have to "
            "learn its words anew. Unless you mean that, use the model's own tokenizer. To borrow "
            "only another model's template, pass chat_template=."
        )


def most_positions(model: Any) -> int | None:
    """The longest sequence, if the model looks positions up in a table, as GPT-2 and OPT do."""
    tables = ("wpe", "embed_positions", "position_embeddings")
    has_table = any(name.endswith(tables) for name, _ in model.named_modules())
    return getattr(model.config, "max_position_embeddings", None) if has_table else None


def adapter_folder(model: Any, folder: Path) -> Path | None:
    """Where the model's LoRA adapter is kept by itself; None if it has none."""
    if not is_adapted(model):
        return None
    return Path(f"{os.path.abspath(folder)}-lora")


def save_model(model: Any, data: Any, folder: Path, base_fingerprint: str | None) -> None:
    """Writes the model and the DataModule's tokenizer or processor, template and stop tokens.

    LoRA is merged into the weights, and is also kept by itself in a folder beside them.
    """
    tokenizer: Any = copy.deepcopy(getattr(data, "tokenizer", None))
    if tokenizer is not None and (templates := getattr(data, "chat_templates", None)):
        # The model then gets the prompts that it was trained on, with no variables passed.
        variables = getattr(data, "chat_template_kwargs", None) or {}
        templates = {name: with_defaults(text, variables) for name, text in templates.items()}
        tokenizer.chat_template = templates["default"] if len(templates) == 1 else templates
        _set_stop_tokens(model, tokenizer, data.stop_token_ids, "".join(templates.values()))
    if processor := copy.copy(getattr(data, "processor", None)):
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template

    def save(model: Any, staging: Path) -> None:
        model.save_pretrained(staging)
        if not any(staging.iterdir()):  # transformers only logs some of its failures.
            raise DataError(f"The model wrote no files, so nothing was saved to {folder}.")
        if hasattr(tokenizer, "save_pretrained"):
            (processor or tokenizer).save_pretrained(staging)
        if is_adapted(model) and base_fingerprint:
            (staging / BASE_FINGERPRINT).write_text(base_fingerprint, encoding="utf-8")

    if adapter := adapter_folder(model, folder):
        if os.path.isdir(model.name_or_path):  # The adapter must find its base from any folder.
            model.active_peft_config.base_model_name_or_path = os.path.abspath(model.name_or_path)
        output_folder.write(adapter, partial(save, model))
        model = copy.deepcopy(model).merge_and_unload()
    output_folder.write(folder, partial(save, model))


def _set_stop_tokens(model: Any, tokenizer: Any, stops: list[int], template: str) -> None:
    if not stops:
        return
    every = list(dict.fromkeys([*stops, *stop_tokens_of(model)]))
    model.generation_config.eos_token_id = every if len(every) > 1 else every[0]
    if "eos_token" not in template:  # Otherwise the template would now write another text.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
