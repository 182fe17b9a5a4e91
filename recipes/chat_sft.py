"""Fine-tune on chats: `python recipes/chat_sft.py fit --data.data chats.jsonl`."""

from pathlib import Path
from typing import Any

import torch

from datamodules import ChatSFTDataModule
from recipes import sharding
from recipes.causal_lm import CausalLM
from recipes.command_line.cli import SAME_AS_MODEL, RecipeCLI, run
from recipes.lora import base_of_adapter


class ChatCLI(RecipeCLI):
    """The tokenizer follows `--model.model`, unless one is named, and "fsdp" means FSDP2."""

    def before_instantiate_classes(self) -> None:
        model, data = self.config.model, self.config.data
        name, adapter = model.model, model.adapter
        if adapter and not ("model.model" in self.given.chosen or self.checkpoint or self.initial):
            name = model.model = base_of_adapter(adapter) or name
        if data.tokenizer == SAME_AS_MODEL:
            # An adapter's own tokenizer has the template and the tokens that it was trained with.
            has_own = Path(adapter or str(name), "tokenizer_config.json").expanduser().is_file()
            data.tokenizer = (adapter or name) if has_own else base_of_adapter(name) or name
        if getattr(self.config.trainer, "strategy", None) == "fsdp":
            self.config.trainer.strategy = sharding.NAME

    def mixed_precision(self, accelerator: Any) -> str | None:
        # Language models are nearly all matrix products, which such a CPU does twice as fast.
        has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return super().mixed_precision(accelerator) or ("bf16-mixed" if has_bf16 else None)


if __name__ == "__main__":
    run(CausalLM, ChatSFTDataModule, __file__, cli=ChatCLI)
