"""Loads Hugging Face language models, and has them write replies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.text.batches import NO_LOSS
from datamodules.text.model_checks.probing import device_of, probing
from datamodules.text.tokenizer import load_tokenizer, padding_id
from recipes.lora import stop_tokens_of

_USUAL_TEXT = "It is the end of the day."
REPLIES_FILE = "replies.jsonl"
_SHOWN_CHARACTERS = 200


def load_model(name: str | None, from_config: bool, settings: dict[str, Any], dtype: str) -> Any:
    """A model with its trained weights or, `from_config`, random ones."""
    import transformers

    if name is None and "model_type" not in settings:
        raise DataError("Name a model, or give a config with a model_type such as 'llama'.")
    try:
        if name is None:
            config = transformers.AutoConfig.for_model(**settings)
        else:
            # The settings may be a checkpoint's, so they cannot consent to running a model's code.
            options = settings | {"return_unused_kwargs": True, "trust_remote_code": None}
            config, unused = transformers.AutoConfig.from_pretrained(name, **options)
            if unknown := sorted(unused.keys() & settings.keys()):
                raise DataError(f"config names {', '.join(unknown)}, which the model lacks.")
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader: Any = transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config") and not is_causal:
            loader = transformers.AutoModelForImageTextToText
        if name is None or from_config:
            return loader.from_config(config, dtype=getattr(torch, dtype))
        return loader.from_pretrained(name, config=config, dtype=getattr(torch, dtype))
    except (OSError, ValueError) as error:
        what = name or settings["model_type"]
        raise DataError(f"{what!r} cannot be loaded as a causal language model: {error}") from None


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


# Replies.


def prompt_of(ids: Tensor, labels: Tensor) -> Tensor:
    """What comes before the last reply; of a text in which everything has loss, the first half."""
    has_loss = labels != NO_LOSS
    starts = (has_loss[1:] & ~has_loss[:-1]).nonzero()[:, 0] + 1
    if len(starts) and starts[-1] > 1:
        return ids[: starts[-1]]
    return ids[: (len(ids) + 1) // 2]


def generate(
    model: Any, data: Any, prompts: Sequence[Tensor], most_tokens: int, is_sharded: bool
) -> list[str]:
    """The likeliest reply to each prompt, without its stop token. Random state stays as it was.

    If the model is sharded, all ranks must call this together.
    """
    if limit := most_positions(model):
        most_tokens = min(most_tokens, limit // 2)
        prompts = [prompt[most_tokens - limit :] for prompt in prompts]
    stops = stop_tokens_of(model)
    stops += data.stop_token_ids if getattr(data, "chat_templates", None) else []
    pad_id, device = padding_id(data.tokenizer), device_of(model)
    ids = pad_sequence(list(prompts), True, pad_id, "left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], True, 0, "left")
    with probing(model):
        written = model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            max_new_tokens=most_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=stops or None,
            pad_token_id=pad_id,
            synced_gpus=is_sharded and torch.distributed.get_world_size() > 1,
        )
    replies = []
    for reply in written[:, ids.shape[1] :].tolist():
        end = next((at for at, token in enumerate(reply) if token in stops), len(reply))
        replies.append(data.tokenizer.decode(reply[:end]))
    return replies


def log_replies(trainer: L.Trainer, prompts: Sequence[str], replies: Sequence[str]) -> None:
    """Prints them in short, and adds them in full to a file in the run's log folder."""
    lines = []
    for prompt, reply in zip(prompts, replies, strict=True):
        lines.append(json.dumps({"step": trainer.global_step, "prompt": prompt, "reply": reply}))
        if trainer.progress_bar_callback:
            shown = f"{prompt[-_SHOWN_CHARACTERS:]!r} -> {reply[:_SHOWN_CHARACTERS]!r}"
            trainer.lightning_module.print(printable(shown))
    folder = getattr(trainer.logger, "log_dir", None)
    if isinstance(folder, str) and "://" not in folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, REPLIES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
