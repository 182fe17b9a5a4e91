"""Train on preference pairs: `python recipes/dpo.py fit --data.data pairs.jsonl`."""

from pathlib import Path

from datamodules import PreferenceDataModule
from recipes.chat_sft import ChatCLI
from recipes.command_line.cli import run
from recipes.preference_lm import DPO

DEFAULTS = Path(__file__).with_suffix(".yaml")

if __name__ == "__main__":
    run(DPO, PreferenceDataModule, DEFAULTS, use_newest_checkpoint=True, cli=ChatCLI)
