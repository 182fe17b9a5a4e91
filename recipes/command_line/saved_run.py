"""Which options a command takes from a checkpoint. The parser merges them with the user's own.

With `--ckpt_path` it is the same run, so it takes them all. With `--init_from` it is a new run, so
it takes only what the weights need.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L

import recipes
from datamodules.base import BaseDataModule
from datamodules.common.outputs import existing_paths
from datamodules.errors import DataError
from recipes.checkpoints import Checkpoint, code_in, parameter_of
from recipes.command_line.parser import PACKAGES, Given, Options, class_named

# A model's arguments of these names are filled from the DataModule's attributes.
LINKED = (
    *("num_classes", "in_channels", "multi_label", "num_features", "num_outputs", "task"),
    *("code_counts", "codes_per_sample"),
)
RUN_OPTIONS = ("effective_batch_size", "lr_scaling", "lr_batch_size", "checkpoint_minutes")
BASE_MODEL = "model.model"
START_ANEW = "start a new run from its weights with fit --init_from"

# The other places, such as `labels` and `exclude`, hold only as long as this one does.
_MAIN_PLACES = ("data", "data_dir", "root", "train")
# These are about the rows and labels of the training data, so new data to predict on has none.
_OF_TRAINING_DATA = (
    *("val_split", "fold", "num_folds", "hold_out", "group_by", "subset", "drop", "drop_last"),
    *("balance", "weights", "block_shuffle", "mixup", "cutmix", "mix_off_epochs", "variants"),
    *("task", "classes", "image_column", "label_column", "label_separator", "label_dtype"),
    *("label_out_dtype", "label_model", "loss_model", "ignore"),
    *("label_pattern", "split_column", "fold_column", "extras", "run_order"),
    *("box_format", "mosaic", "instance_masks", "keypoints"),
)
# These name the model's files, so they hold for any data.
_OF_MODEL = (
    *("model", "adapter", "init_from", "tokenizer", "processor", "chat_template"),
    *("label_model", "loss_model"),
)
_OUTPUT_PATHS = ("default_root_dir", "output_dir", "cache_dir", "dirpath", "save_dir")
# A new run takes these, since the weights have their shape or their meaning from them.
_MODEL_SHAPE = ("model", "network", "widths", "hidden", "embedding_size")
_DATA_ENCODING = ("tokenizer", "processor", "chat_template", "chat_template_kwargs", "categorical")
# The optimiser's saved state would silently replace other values of these.
_IN_OPTIMIZER_STATE = ("lr", "learning_rate", "weight_decay", "momentum", "betas")


def known_classes(checkpoint: Checkpoint, recipe: dict[str, Any]) -> Options:
    """The checkpoint's classes that are ours, where the recipe has none. No other is imported."""
    names = {}
    for group, path in checkpoint.classes.items():
        module, _, name = path.rpartition(".")
        ours = getattr(PACKAGES[group], name) if name in PACKAGES[group].__all__ else None
        if ours and module in ("", ours.__module__) and not recipe[group]:
            names[group] = name
    return names


class SavedRun:
    """The options of the run that wrote a checkpoint, as far as the user has not replaced them.

    Args:
        command: Such as "fit".
        recipe: The recipe's "model" and "data" classes. None leaves the choice to an option.
    """

    def __init__(
        self, checkpoint: Checkpoint, given: Given, command: str, recipe: dict[str, Any]
    ) -> None:
        self.checkpoint, self.given = checkpoint, given
        self._command, self._recipe = command, recipe
        self._base_model = given.values.get(BASE_MODEL)

    def same_run(self) -> Options:
        """For `--ckpt_path`."""
        saved = self.checkpoint
        for group, path in saved.classes.items():
            owner, name = self._class(group), path.rpartition(".")[2]
            if owner and name and owner.__name__ != name:
                raise DataError(
                    f"ckpt_path {saved.location} is from a run of {name}, and this command has "
                    f"{owner.__name__}. --ckpt_path means the same run, so {START_ANEW}."
                )
        self._refuse_other_base_model()
        names = [name for name in saved.model_arguments if name not in LINKED]
        options = self._options("model", saved.model_arguments, names) | self.same_data()
        if self._command != "fit":
            return options
        if "optimizer_states" not in saved.content and saved.path.is_file():
            raise DataError(f"ckpt_path {saved.location} has no optimiser, so {START_ANEW}.")
        self._refuse_other_optimizer_settings()
        trainer = saved.config.get("trainer") or {}
        names = [name for name in trainer if name != "model_registry"]  # It would upload the run.
        general = {n: v for n, v in saved.config.items() if n in ("seed_everything", *RUN_OPTIONS)}
        return options | self._options("trainer", trainer, names) | general

    def same_data(self) -> Options:
        """The same split and batches and, unless other data is named, its place."""
        data_class, saved = self._data_class(), self.checkpoint.data_arguments
        left_out: list[str] = []
        if self._command != "fit":
            # A run that was not to download must not start to when it is evaluated.
            left_out += [name for name in data_class.machine_arguments if name != "download"]
            left_out += ["augment", "transform"]
        if self.has_other_data():
            left_out += [name for name in data_class.location_arguments if name not in _OF_MODEL]
            if self._command == "predict" and not self.given.values.get("data.predict_split"):
                left_out += _OF_TRAINING_DATA
        return self._options("data", saved, [name for name in saved if name not in left_out])

    def new_run(self) -> Options:
        """For `--init_from`."""
        saved, model_class = self.checkpoint, self._class("model") or L.LightningModule
        name = saved.classes["model"].rpartition(".")[2]
        if name in recipes.__all__ and model_class.__name__ in recipes.__all__:
            its_class = getattr(recipes, name)
            if not (issubclass(its_class, model_class) or issubclass(model_class, its_class)):
                raise DataError(
                    f"init_from {saved.location} has the weights of {name}, which do not fit "
                    f"{model_class.__name__}. Leave --init_from out."
                )
        self._refuse_other_base_model()
        options = self._options("model", saved.model_arguments, _MODEL_SHAPE)
        options |= self._options("data", saved.data_arguments, _DATA_ENCODING)
        # No other weights need to be fetched. A language model loads the checkpoint by itself.
        loading = {"pretrained": False, "init_from": saved.location}
        return options | {f"model.{n}": loading[n] for n in loading if parameter_of(model_class, n)}

    def has_other_data(self) -> bool:
        """Another spelling of the run's own path is not other data."""
        saved, given = self.checkpoint.data_arguments, self.given.values
        return any(
            _files(given[f"data.{name}"]) != _files(self.checkpoint.locate_input(saved.get(name)))
            for name in _MAIN_PLACES
            if f"data.{name}" in given
        )

    def is_only_for_its_data(self) -> bool:
        """Whether the user asks for a model's own weights, and not those of the latest run."""
        given, saved = self.given, self.checkpoint
        if not self._base_model:
            return False
        if BASE_MODEL in given.typed or not self._began_as_given_model():
            return True
        # The config of a run names the model that it began with.
        is_its_config = any(path.resolve() in saved.config_files for path in given.config_files)
        return bool(saved.config) and BASE_MODEL in given.chosen and not is_its_config

    def _began_as_given_model(self) -> bool:
        """Whether `--model.model` is what the run began with, perhaps in a new place."""
        given, saved = self._base_model, self.checkpoint.model_arguments.get("model")
        if given is None or not isinstance(saved, str) or given == saved:
            return True
        old, new = Path(self.checkpoint.locate_input(saved)).expanduser(), Path(given).expanduser()
        if old.exists():
            return new.exists() and old.samefile(new)
        could_be_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", saved)
        return new.is_dir() and (not could_be_on_hub or old.name.lower() in given.lower())

    def _refuse_other_base_model(self) -> None:
        if not self._began_as_given_model():
            raise DataError(
                f"--{BASE_MODEL} is {self._base_model}, but its weights would be "
                "replaced by those of the checkpoint, which began as "
                f"{self.checkpoint.model_arguments['model']}. Give only one of the two."
            )

    def _refuse_other_optimizer_settings(self) -> None:
        saved = self.checkpoint
        then = saved.config | {f"model.{n}": value for n, value in saved.model_arguments.items()}
        names = [*(f"model.{name}" for name in _IN_OPTIMIZER_STATE), "lr_scaling", "lr_batch_size"]
        if then.get("lr_scaling", "none") != "none":
            names.append("effective_batch_size")
        for name in names:
            now = self.given.values.get(name)  # A run's config leaves open what the model chose.
            if now is not None and name in then and json.dumps(now) != json.dumps(then[name]):
                raise DataError(
                    f"{name} is {now}, but the checkpoint's optimiser would go on with that of "
                    f"its run ({then[name]}). Leave {name} out, or {START_ANEW}."
                )

    def _class(self, group: str) -> type | None:
        """The recipe's, else the user's, else the checkpoint's if it is one of ours."""
        names = known_classes(self.checkpoint, self._recipe) | self.given.values
        found = self._recipe[group] or class_named(group, names.get(group))
        if found is None and (path := self.checkpoint.classes[group]):
            raise DataError(
                f"The checkpoint's {group} is {path}. No code is loaded on the word of a "
                f"checkpoint. If you trust that class, give its import path with --{group}."
            )
        return found

    def _data_class(self) -> type[BaseDataModule]:
        found = self._class("data")
        return found if found and issubclass(found, BaseDataModule) else BaseDataModule

    def _options(self, group: str, saved: Options, names: Sequence[str]) -> Options:
        """Every saved argument of a class passes through here, and is checked before its use."""
        owner = L.Trainer if group == "trainer" else self._class(group)
        if owner is None:
            return {}
        options: Options = {}
        if group != "trainer" and not self._recipe[group]:
            options[group] = f"{owner.__module__}.{owner.__name__}"
        for name in names:
            option = f"{group}.{name}"
            if name not in saved or option in self.given.values or not parameter_of(owner, name):
                continue
            if not (code := code_in(owner, name, value := self._located(name, saved[name]))):
                options[option] = value
            # If evaluation needs an object of the data's, such as `convert`, the data will say so.
            elif self._command == "fit" or group == "model" or name == "eval_transform":
                raise DataError(
                    f"The checkpoint's run had {code:.200} in {option}. No code is loaded on the "
                    f"word of a checkpoint: give --{option} yourself, or the run's config.yaml "
                    "with --config."
                )
        return options

    def _located(self, name: str, value: Any) -> Any:
        if name in _OF_MODEL or name in self._data_class().location_arguments:
            # A tokenizer that came from the model's folder has moved with it.
            is_model = value and value == self.checkpoint.model_arguments.get("model")
            moved = is_model and self._began_as_given_model() and self._base_model
            return moved or self.checkpoint.locate_input(value)
        if isinstance(value, list):
            return [self._located(name, item) for item in value]
        if isinstance(value, dict):
            return {key: self._located(key, item) for key, item in value.items()}
        return self.checkpoint.locate_output(value) if name in _OUTPUT_PATHS else value


def _files(place: Any) -> Any:
    """What an argument names, however it is spelt."""
    return [path.resolve() for path in existing_paths(place)] or place
