"""Fine-tune on chats: `python recipes/chat_sft.py fit --data.data chats.jsonl`."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LightningCLI

from datamodules import ChatSFTDataModule
from recipes import sharding
from recipes.causal_lm import CausalLM
from recipes.command_line.cli import RecipeCLI, run
from recipes.lora import base_of_adapter

DEFAULTS = Path(__file__).with_suffix(".yaml")
SAME_AS_MODEL = "same-as-model"


class ChatCLI(RecipeCLI):
    """The tokenizer follows `--model.model`, unless one is named, and "fsdp" means FSDP2."""

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        if settings.data.tokenizer == SAME_AS_MODEL or (
            settings.model and settings.model.get("adapter")
        ):
            self._follow_model(settings)
        if self.subcommand in LightningCLI.subcommands() and settings.trainer.strategy == "fsdp":
            settings.trainer.strategy = sharding.NAME

    def _follow_model(self, settings: Any) -> None:
        name, adapter = settings.model["model"], settings.model.get("adapter")
        if (
            adapter
            and not self.given.is_chosen("model.model")
            and not (self.checkpoint or self.initial)
        ):
            name = settings.model["model"] = base_of_adapter(adapter) or name
        if settings.data.tokenizer == SAME_AS_MODEL:
            # An adapter's own tokenizer has the template and the tokens that it was trained with.
            folder = Path(adapter or str(name)).expanduser()
            has_own = (folder / "tokenizer_config.json").is_file()
            settings.data.tokenizer = (
                (adapter or name) if has_own else base_of_adapter(name) or name
            )

    def mixed_precision(self, accelerator: Any) -> str | None:
        # Language models are nearly all matrix products, which such a CPU does twice as fast.
        has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return super().mixed_precision(accelerator) or ("bf16-mixed" if has_bf16 else None)


if __name__ == "__main__":
    run(CausalLM, ChatSFTDataModule, DEFAULTS, use_newest_checkpoint=True, cli=ChatCLI)
