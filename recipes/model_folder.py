"""Decides, before the first step, where a language model will be saved."""

from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from recipes import output_folder
from recipes.pretrained import adapter_folder


def checked_output_folder(
    trainer: Any, model: Any, output_dir: str | None, adapter: str | None
) -> Path | None:
    """Where this fit will save the model, if anywhere. Rank 0 looks, and all ranks refuse."""
    if trainer.fast_dev_run or not (output_dir or trainer.checkpoint_callback):
        return None
    if "://" in (output_dir or ""):
        raise DataError(f"output_dir must be a local folder, not {output_dir!r}.")
    log_dir = trainer.log_dir or "."
    folder = Path(output_dir or Path(log_dir, "model")).expanduser()
    tokenizer = getattr(trainer.datamodule, "tokenizer", None)
    inputs = [getattr(source, "name_or_path", "") for source in (model, tokenizer)]
    inputs += [adapter] if adapter else []
    checkpoint_folders = [getattr(c, "dirpath", None) for c in trainer.checkpoint_callbacks]
    run_folders = [log_dir, *filter(None, checkpoint_folders)]
    refusal = None
    if trainer.is_global_zero:
        try:
            for output in filter(None, (folder, adapter_folder(model, folder))):
                output_folder.refuse_unsafe(output, inputs, run_folders)
        except DataError as error:
            refusal = str(error)
    if refusal := trainer.strategy.broadcast(refusal):
        raise DataError(refusal)
    return folder
