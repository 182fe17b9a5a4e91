"""Has a language model write the replies to a batch's prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from datamodules.common.plain_text import printable
from datamodules.text.batches import NO_LOSS
from datamodules.text.model_checks.probing import device_of, probing
from datamodules.text.tokenizer import padding_id
from recipes.new_tokens import stop_tokens_of
from recipes.pretrained import most_positions

REPLIES_FILE = "replies.jsonl"
_SHOWN_CHARACTERS = 200


def can_generate(model: Any, data: Any) -> bool:
    """Text needs a tokenizer, and prompts with pictures need more than their tokens."""
    has_tokenizer = getattr(data, "tokenizer", None) is not None
    return has_tokenizer and getattr(data, "processor", None) is None and hasattr(model, "generate")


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
