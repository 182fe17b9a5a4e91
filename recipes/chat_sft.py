"""Fine-tune on chats: `python recipes/chat_sft.py fit --data.data chats.jsonl`."""

from pathlib import Path

from datamodules import ChatSFTDataModule
from recipes.causal_lm import CausalLM
from recipes.cli import RecipeCLI, run

DEFAULTS = Path(__file__).with_suffix(".yaml")
SAME_AS_MODEL = "same-as-model"


class ChatCLI(RecipeCLI):
    """The tokenizer follows `--model.model`, unless `--data.tokenizer` names another."""

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        if settings.data.tokenizer == SAME_AS_MODEL:
            settings.data.tokenizer = settings.model["model"]


if __name__ == "__main__":
    run(CausalLM, ChatSFTDataModule, DEFAULTS, use_newest_checkpoint=True, cli=ChatCLI)
