"""Train a language model on tokens or text: `python recipes/pretrain.py fit --data.data corpus/`.

It goes on from the weights of `--model.model`. With `--model.from_config true` it starts afresh.
"""

from datamodules import TokenDataModule
from recipes.causal_lm import CausalLM
from recipes.chat_sft import ChatCLI
from recipes.command_line.cli import run

if __name__ == "__main__":
    run(CausalLM, TokenDataModule, __file__, cli=ChatCLI)
