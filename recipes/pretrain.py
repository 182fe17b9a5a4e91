"""Train a language model on tokens or text: `python recipes/pretrain.py fit --data.data corpus/`.

It goes on from the weights of `--model.model`. With `--model.from_config true` it starts afresh.
"""

from pathlib import Path

from datamodules import TokenDataModule
from recipes.causal_lm import CausalLM
from recipes.chat_sft import ChatCLI
from recipes.command_line.cli import run

DEFAULTS = Path(__file__).with_suffix(".yaml")

if __name__ == "__main__":
    run(CausalLM, TokenDataModule, DEFAULTS, use_newest_checkpoint=True, cli=ChatCLI)
