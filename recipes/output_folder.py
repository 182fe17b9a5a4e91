"""Saves a language model into a folder, and never over an input or a file that we did not write."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from datamodules.text.chat.templates.rendering import with_defaults
from recipes.lora import BASE_FINGERPRINT, is_adapted, stop_tokens_of

# The list of the files that we wrote in a folder.
MANIFEST = ".datamodules.json"

_UNFINISHED = ".saving-"
_HARMLESS = (f"{_UNFINISHED}*", "*.ckpt", "config.yaml", "hparams.yaml", "metrics.csv", "events.*")
# What `from_pretrained` would read along with our files, or what ours might replace.
_MODEL_FILES = ("*.safetensors*", "*.bin", "*config.json", "tokenizer*", "*chat_template*")
_ADVICE = "Name a new or empty folder with output_dir= (--model.output_dir)."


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
    checkpoint_folders = [getattr(c, "dirpath", None) for c in trainer.checkpoint_callbacks]
    run_folders = [log_dir, *filter(None, checkpoint_folders)]
    refusal = None
    if trainer.is_global_zero:
        try:
            for output in filter(None, (folder, _adapter_folder(model, folder))):
                _refuse_unsafe(output, [*inputs, adapter or ""], run_folders)
        except DataError as error:
            refusal = str(error)
    if refusal := trainer.strategy.broadcast(refusal):
        raise DataError(refusal)
    return folder


def _adapter_folder(model: Any, folder: Path) -> Path | None:
    """Where the model's LoRA adapter is kept by itself; None if it has none."""
    return Path(f"{os.path.abspath(folder)}-lora") if is_adapted(model) else None


def save_model(model: Any, data: Any, folder: Path, base_fingerprint: str | None) -> None:
    """Writes the model and the DataModule's tokenizer or processor, template and stop tokens.

    LoRA is merged into the weights, and is also kept by itself in a folder beside them.
    """
    tokenizer: Any = copy.deepcopy(getattr(data, "tokenizer", None))
    if tokenizer is not None and (templates := getattr(data, "chat_templates", None)):
        # The model then gets the prompts that it was trained on, with no variables passed.
        variables = getattr(data, "chat_template_kwargs", None) or {}
        templates = {name: with_defaults(text, variables) for name, text in templates.items()}
        tokenizer.chat_template = templates["default"] if len(templates) == 1 else templates
        _set_stop_tokens(model, tokenizer, data.stop_token_ids, "".join(templates.values()))
    if processor := copy.copy(getattr(data, "processor", None)):
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template

    def save(model: Any, staging: Path) -> None:
        model.save_pretrained(staging)
        if not any(staging.iterdir()):  # transformers only logs some of its failures.
            raise DataError(f"The model wrote no files, so nothing was saved to {folder}.")
        if hasattr(tokenizer, "save_pretrained"):
            (processor or tokenizer).save_pretrained(staging)
        if is_adapted(model) and base_fingerprint:
            (staging / BASE_FINGERPRINT).write_text(base_fingerprint, encoding="utf-8")

    if adapter := _adapter_folder(model, folder):
        if os.path.isdir(model.name_or_path):  # The adapter must find its base from any folder.
            model.active_peft_config.base_model_name_or_path = os.path.abspath(model.name_or_path)
        write(adapter, partial(save, model))
        model = copy.deepcopy(model).merge_and_unload()
    write(folder, partial(save, model))


def _set_stop_tokens(model: Any, tokenizer: Any, stops: list[int], template: str) -> None:
    if not stops:
        return
    every = list(dict.fromkeys([*stops, *stop_tokens_of(model)]))
    model.generation_config.eos_token_id = every if len(every) > 1 else every[0]
    if "eos_token" not in template:  # Otherwise the template would now write another text.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])


def _refuse_unsafe(folder: Path, inputs: Collection[str], run_folders: Collection[str]) -> None:
    """Raises `DataError` unless a model can be saved in `folder` without harm.

    Args:
        folder: It may be missing, empty, or one that `write` filled.
        inputs: The names or folders of the run's model and tokenizer.
        run_folders: Where the run keeps its logs and checkpoints, which may be inside `folder`.
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    cannot = f"The model cannot be saved to {folder}"
    if not existing.is_dir():
        raise DataError(f"{cannot}: {existing} is a file, not a folder. {_ADVICE}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise DataError(f"{cannot}: there is no permission to write in {existing}. {_ADVICE}")
    if existing != folder:
        return
    if any(os.path.isdir(name) and folder.samefile(name) for name in inputs):
        raise DataError(f"{cannot}: the run reads its base model or tokenizer there. {_ADVICE}")
    ours = _written_names(folder)
    for path in sorted(folder.iterdir()):
        holds_run = any(Path(run).resolve().is_relative_to(path.resolve()) for run in run_folders)
        if path.name in ours or holds_run or _matches(path.name, _HARMLESS):
            continue
        if not ours or _matches(path.name, _MODEL_FILES):
            raise DataError(
                f"{cannot}: it holds {path.name!r}, which no recipe is known to have written. "
                f"{_ADVICE}"
            )


def write(folder: Path, save: Callable[[Path], None]) -> None:
    """Has `save` fill a temporary folder, and only then moves its files over the earlier ones."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=folder))
    try:
        save(staging)
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    new = {path.name for path in staging.iterdir()}
    earlier = _written_names(folder)
    if clashes := sorted(name for name in new - earlier if os.path.lexists(folder / name)):
        raise DataError(
            f"{folder / clashes[0]} is not ours to replace, so the trained model is in {staging}."
        )
    # If this is cut short, the folder is still known as ours, and `staging` has what is missing.
    _list_written(folder, new | earlier, staging)
    for path in list(folder.iterdir()):
        if path.name in earlier and path.is_dir():
            shutil.rmtree(path)
        elif path.name in earlier - new - {MANIFEST}:
            path.unlink()
    for name in sorted(new):
        os.replace(staging / name, folder / name)
    _list_written(folder, new, staging)
    staging.rmdir()


def _written_names(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _list_written(folder: Path, names: set[str], staging: Path) -> None:
    (staging / MANIFEST).write_text(json.dumps({"files": sorted(names - {MANIFEST})}, indent=1))
    os.replace(staging / MANIFEST, folder / MANIFEST)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
