"""Train on preference pairs: `python recipes/dpo.py fit --data.data pairs.jsonl`."""

from datamodules import PreferenceDataModule
from recipes.chat_sft import ChatCLI
from recipes.command_line.cli import run
from recipes.preference_lm import DPO

if __name__ == "__main__":
    run(DPO, PreferenceDataModule, __file__, cli=ChatCLI)
