"""What the command line takes from a checkpoint, so that it need not be typed again."""

import json
import os
import re
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from recipes.command_line.checkpoints import Checkpoint
from recipes.command_line.overrides import CommandLineOverrides
from recipes.command_line.trust import TRUSTED_MODULES, untrusted_part

# A model's arguments of these names are filled from the DataModule's attributes.
LINKED = (
    *("num_classes", "in_channels", "multi_label", "num_features", "num_outputs", "task"),
    *("code_counts", "codes_per_sample"),
)
RUN_OPTIONS = ("effective_batch_size", "lr_scaling", "lr_batch_size", "checkpoint_minutes")
BASE_MODEL = "model.model"

# The other places, such as `labels` and `exclude`, hold only as long as this one does.
_MAIN_PLACES = {"data.data", "data.data_dir", "data.root", "data.train"}
# These are about the rows and labels of the training data, so new data to predict on has none.
_OF_TRAINING_DATA = (
    *("val_split", "fold", "num_folds", "hold_out", "group_by", "subset", "drop", "drop_last"),
    *("balance", "weights", "block_shuffle", "mixup", "cutmix", "mix_off_epochs", "variants"),
    *("task", "classes", "image_column", "label_column", "label_separator", "label_dtype"),
    *("label_out_dtype", "label_model", "loss_model", "ignore"),
    *("label_pattern", "fold_column", "extras", "run_order"),
    *("box_format", "mosaic", "instance_masks", "keypoints"),
)
_INPUT_PATHS = (
    *BaseDataModule.location_arguments,
    *("model", "adapter", "tokenizer", "chat_template", "label_model", "loss_model"),
)
_OUTPUT_PATHS = ("default_root_dir", "output_dir", "cache_dir", "dirpath", "save_dir")
# The optimiser's saved state would silently replace other values of these.
_IN_OPTIMIZER_STATE = (
    *(f"model.{name}" for name in ("lr", "learning_rate", "weight_decay", "momentum", "betas")),
    *("lr_scaling", "lr_batch_size"),
)


class SavedOptions:
    """The options of a checkpoint's run, less those that the user has typed.

    Args:
        model_class: The recipe's, or None if `--model` names it.
        data_class: Likewise.
        with_model: Also take the model, rather than only the data.

    Attributes:
        values: Each option's value by its name, such as "data.root".
        relocated: The data's arguments whose paths had to be spelt otherwise.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        typed: CommandLineOverrides,
        model_class: type | None,
        data_class: type | None,
        with_model: bool = True,
    ) -> None:
        self.checkpoint, self.typed = checkpoint, typed
        self._is_fit = typed.command == "fit"
        self._trusted_modules = (*TRUSTED_MODULES, *_users_module(checkpoint.model_class))
        saved = self._model(model_class) if with_model else {}
        saved |= self._data(data_class)
        if self._is_fit:
            saved |= self._run()
        self.values: dict[str, Any] = {}
        self.relocated: list[str] = []
        for name, value in saved.items():
            if name not in typed.values or name in ("model", "data"):
                self._take(name, value)
        typed_model = typed.values.get(BASE_MODEL)
        was_models_own = saved.get("data.tokenizer") == _base_model(checkpoint)
        if typed_model and was_models_own and "data.tokenizer" in self.values:
            self.values["data.tokenizer"] = typed_model
            self.relocated.append("tokenizer")

    def arguments(self) -> list[str]:
        """For the parser, before the user's own."""
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, default=str)
            for name, value in self.values.items()
        }
        return [f"--{name}={text}" for name, text in texts.items()]

    def check(self, config: Namespace) -> None:
        """Call it with the parsed options, before anything is built from them."""
        for name in self.values.keys() - {"model", "data"}:
            # The parser also makes classes and functions of mere names, and reads files.
            self._refuse_untrusted(name, parsed_value(config, name))
        if self._is_fit:
            self._refuse_other_optimizer_settings(config)

    def _model(self, fixed_class: type | None) -> dict[str, Any]:
        arguments = _named("model", self.checkpoint.model_arguments, skip=LINKED)
        if fixed_class:
            return arguments
        name = self.typed.values.get("model") or _class_name(self.checkpoint.model_class)
        return {"model": name, **arguments} if name else {}

    def _data(self, fixed_class: type | None) -> dict[str, Any]:
        """The same split and batches and, unless other data is named, its place."""
        checkpoint, typed = self.checkpoint, self.typed
        recorded = checkpoint.config.get("data") or {}
        name: str | None
        if fixed_class:
            name, chosen = fixed_class.__name__, {}
        else:
            name = typed.values.get("data") or _class_name(checkpoint.data_class)
            chosen = {"data": name} if name else {}
        if str(name).rpartition(".")[2] != checkpoint.data_class:
            return chosen
        # The checkpoint's own list of arguments lacks objects and long lists.
        arguments = recorded.get("init_args", {} if "class_path" in recorded else recorded)
        arguments = arguments | checkpoint.data_arguments
        skip: list[str] = []
        if not self._is_fit:
            # A run that was not to download must not start to when it is evaluated.
            skip += [key for key in BaseDataModule.machine_arguments if key != "download"]
            skip += [key for key, value in arguments.items() if "class_path" in str(value)]
        if typed.values.keys() & _MAIN_PLACES:
            skip += BaseDataModule.location_arguments
            skip += _OF_TRAINING_DATA if typed.command == "predict" else ()
        return chosen | _named("data", arguments, tuple(skip))

    def _run(self) -> dict[str, Any]:
        config, typed = self.checkpoint.config, self.typed.values
        saved = _named("trainer", config.get("trainer") or {})
        saved |= {key: config[key] for key in ("seed_everything", *RUN_OPTIONS) if key in config}
        if "effective_batch_size" in typed:
            saved.pop("trainer.accumulate_grad_batches", None)
        if "trainer.accumulate_grad_batches" in self.typed.chosen:
            saved.pop("effective_batch_size", None)
        # A limit that the run has reached would make a new one of the other sort count for nothing.
        steps, epochs = saved.get("trainer.max_steps"), saved.get("trainer.max_epochs")
        if "trainer.max_epochs" in typed and steps:
            if self.checkpoint.content.get("global_step", 0) >= steps:
                saved["trainer.max_steps"] = -1
        elif "trainer.max_steps" in typed and epochs:
            saved["trainer.max_epochs"] = epochs if self._epochs_done() < epochs else -1
        return saved

    def _epochs_done(self) -> int:
        position = self.checkpoint.content.get("datamodules_resume", {})
        return position.get("epoch", 0) + position.get("is_last", False)

    def _take(self, name: str, value: Any) -> None:
        if not self._is_fit and untrusted_part(value, self._trusted_modules):
            return  # If evaluation needs it, the model or the data will say so.
        self._refuse_untrusted(name, value)
        group, _, argument = name.rpartition(".")
        located = self._with_outputs_located(argument, value)
        if group in ("model", "data") and argument in _INPUT_PATHS:
            located = self.checkpoint.locate_input(value)
        if group == "data" and located != value:
            self.relocated.append(argument)
        self.values[name] = located

    def _with_outputs_located(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._with_outputs_located(name, item) for item in value]
        if isinstance(value, dict):
            return {key: self._with_outputs_located(key, item) for key, item in value.items()}
        return self.checkpoint.locate_output(value) if name in _OUTPUT_PATHS else value

    def _refuse_untrusted(self, name: str, value: Any) -> None:
        if part := untrusted_part(value, self._trusted_modules):
            raise DataError(
                f"The checkpoint's run had {part} in {name}. That is not built on the word of a "
                f"checkpoint: give --{name} yourself, or the run's config.yaml with --config."
            )

    def _refuse_other_optimizer_settings(self, config: Namespace) -> None:
        saved = _named("model", self.checkpoint.model_arguments) | self.checkpoint.config
        names = list(_IN_OPTIMIZER_STATE)
        if saved.get("lr_scaling", "none") != "none":
            names.append("effective_batch_size")
        for name in names:
            if name not in self.typed.values or name not in saved:
                continue
            now = parsed_value(config, name)
            if json.dumps(now, default=str) != json.dumps(saved[name], default=str):
                raise DataError(
                    f"{name} is {now}, but the checkpoint's optimiser would go on with that of its "
                    f"run ({saved[name]}). Leave {name} out, or start a new run."
                )


def parsed_value(config: Namespace, name: str) -> Any:
    """An option's value, whether its group's class is fixed or chosen."""
    group, _, argument = name.rpartition(".")
    if group and "class_path" in (config.get(group) or {}):
        return config.get(f"{group}.init_args.{argument}")
    return config.get(name)


def names_model_to_evaluate(typed: CommandLineOverrides, newest: Checkpoint) -> bool:
    """Whether the user asks for a model's own weights, and not those of the latest run."""
    if not typed.values.get(BASE_MODEL):
        return False
    if BASE_MODEL in typed.on_command_line or not _is_same_base(typed, newest):
        return True
    # The config of a run names the model that it began with.
    given = {path.resolve() for path in typed.config_files}
    return bool(newest.config) and BASE_MODEL in typed.chosen and not given & {*newest.config_files}


def refuse_other_base_model(typed: CommandLineOverrides, checkpoint: Checkpoint) -> None:
    if typed.values.get(BASE_MODEL) and not _is_same_base(typed, checkpoint):
        raise DataError(
            f"--{BASE_MODEL} is {typed.values[BASE_MODEL]}, but its weights would be replaced by "
            f"those of the checkpoint, which began as {_base_model(checkpoint)}. Give only one of "
            f"--{BASE_MODEL} and --ckpt_path."
        )


def _base_model(checkpoint: Checkpoint) -> Any:
    return checkpoint.model_arguments.get("model")


def _is_same_base(typed: CommandLineOverrides, checkpoint: Checkpoint) -> bool:
    """Whether the typed model is the one that the run began with, perhaps in a new place."""
    given, saved = typed.values[BASE_MODEL], _base_model(checkpoint)
    if not isinstance(given, str) or not isinstance(saved, str) or given == saved:
        return True
    old, new = Path(checkpoint.locate_input(saved)).expanduser(), Path(given).expanduser()
    if old.exists():
        return new.exists() and old.samefile(new)
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", saved)
    return new.is_dir() and (not could_be_on_hub or old.name.lower() in given.lower())


def _named(group: str, arguments: dict[str, Any], skip: tuple[str, ...] = ()) -> dict[str, Any]:
    skip = (*skip, "class_path", "init_args", "dict_kwargs", "help")
    return {
        f"{group}.{name}": value
        for name, value in arguments.items()
        if str(name).isidentifier() and not name.startswith("_") and name not in skip
    }


def _class_name(name: Any) -> str | None:
    """A mere name. The parser would also take a file, or text, with arguments for the class."""
    is_name = isinstance(name, str) and all(map(str.isidentifier, name.split(".")))
    return name if is_name and not os.path.isfile(name) else None


def _users_module(model_class: Any) -> tuple[str, ...]:
    """The module of the user's own model, which is run in any case."""
    module = str(model_class or "").rpartition(".")[0]
    is_library = module.partition(".")[0] in ("", "recipes", "datamodules", "lightning")
    return () if is_library else (module,)
