"""Which options a command takes from a checkpoint. The parser merges them with the user's own.

With `--ckpt_path` it is the same run, so it takes them all. With `--init_from` it is a new run, so
it takes only what the weights need.
"""

import json
import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import lightning as L
import yaml

import datamodules
import recipes
from datamodules.base import BaseDataModule
from datamodules.common.outputs import existing_paths
from datamodules.errors import DataError
from recipes.checkpoints import Checkpoint, code_in, parameter_of

Options = dict[str, Any]

# A model's arguments of these names are filled from the DataModule's attributes.
LINKED = (
    *("num_classes", "in_channels", "multi_label", "num_features", "num_outputs", "task"),
    *("code_counts", "codes_per_sample"),
)
RUN_OPTIONS = ("effective_batch_size", "lr_scaling", "lr_batch_size", "checkpoint_minutes")
BASE_MODEL = "model.model"
# `--model` and `--data` know the classes of these by their short names.
PACKAGES = {"model": recipes, "data": datamodules}
START_ANEW = "start a new run from its weights with fit --init_from"
# The first line of a config that `--print_config` or a run wrote, and the second line of a run's.
DUMP_HEADER = b"# lightning.pytorch=="
RECORD_HEADER = "What this run used. Give this file as --config to repeat the run."

_GROUPS = ("trainer", "model", "data")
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
# Options that say the same thing in two ways, each with the value that switches it off.
_ALTERNATIVES = (
    {"trainer.max_epochs": None, "trainer.max_steps": -1},
    {"effective_batch_size": None, "trainer.accumulate_grad_batches": 1},
)
# These take a list, so somebody who repeats one may expect both values to be read.
_LISTS_OF_FILES = ("data.data", "data.root", "data.val", "data.test", "data.predict")


class Origin(IntEnum):
    """Where an option comes from. From `FILE` on, somebody has chosen its value."""

    DEFAULT = 0  # Also a file from --print_config, which lists every default.
    RECORDED = 1  # The config.yaml of a run, which lists what it used.
    FILE = 2
    TYPED = 3


class Given:
    """Which options the user has named, and where. The parser alone judges their values.

    Attributes:
        values: The unparsed values by names such as "data.root". A class is under "data".
        config_files: The files that were read.
    """

    def __init__(self, args: Sequence[str]) -> None:
        self.command, self.arguments = (args[0] if args else None), list(args[1:])
        self.values: Options = {}
        self.config_files: list[Path] = []
        self._origins: dict[str, Origin] = {}
        for word, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            if word.startswith("--") or word.partition("=")[0] == "-c":
                name, has_value, text = word.lstrip("-").partition("=")
                self._add(name, text if has_value else following)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin.DEFAULT)

    def is_chosen(self, name: str) -> bool:
        return self.origin(name) >= Origin.FILE

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        return None if value in (None, "", "null") else str(value)

    def over(self, inherited: Options) -> list[str]:
        """For the parser to merge: the inherited options, the user's, and what those switch off."""
        switched_off: Options = {}
        for pair in _ALTERNATIVES if self.command == "fit" else ():
            chosen = [name for name in pair if self.is_chosen(name)]
            for name in chosen if len(chosen) == 1 else ():
                if self.text(name) not in (None, str(pair[name]), str(inherited.get(name))):
                    switched_off |= {other: off for other, off in pair.items() if other != name}
        # Released configs list "dataset", which was the default, and for torchvision meant "unit".
        scaling = self.text("data.normalize"), self.text("data.target_format")
        if scaling == ("dataset", "torchvision") and not self.is_chosen("data.normalize"):
            switched_off["data.normalize"] = None
        return [*_as_arguments(inherited), *self.arguments, *_as_arguments(switched_off)]

    def _add(self, name: str, text: str) -> None:
        value: Any = text
        origin = Origin.TYPED
        if name in ("c", "config", *_GROUPS):
            content = os.fsencode(text)
            if os.path.isfile(text):
                content, origin = Path(text).read_bytes(), Origin.FILE
                self.config_files.append(Path(text).absolute())
            if content.startswith(DUMP_HEADER):
                origin = Origin.RECORDED if RECORD_HEADER.encode() in content else Origin.DEFAULT
            with suppress(yaml.YAMLError):
                value = yaml.safe_load(content)
        for key, item in _flattened("" if name in ("c", "config") else name, value):
            is_repeated = self.origin(key) == origin == Origin.TYPED and item != self.values[key]
            if is_repeated and key in _LISTS_OF_FILES and not name.endswith("+"):
                raise DataError(f'--{key} is given twice. For several, write --{key} "[a, b]".')
            self.values[key], self._origins[key] = item, origin


def _as_arguments(options: Options) -> Iterator[str]:
    for name, value in options.items():
        yield f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Down to a group's arguments. Naming a part of an argument counts as naming it."""
    wrappers = ("", "init_args", "dict_kwargs", "class_path")
    parts = [part for part in name.removesuffix("+").split(".") if part not in wrappers]
    if isinstance(value, dict) and ".".join(parts) in ("", *_GROUPS):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    elif parts:
        yield ".".join(parts[:2]), value


def class_named(group: str, name: str | None) -> type | None:
    """The class that the user has named with `--model` or `--data`, if there is one."""
    if name in PACKAGES[group].__all__:
        return getattr(PACKAGES[group], str(name))
    with suppress(ImportError, AttributeError, ValueError):
        if isinstance(found := pkgutil.resolve_name(str(name)), type):
            return found
    return None


class SavedRun:
    """The options of the run that wrote a checkpoint, as far as the user has not replaced them.

    Args:
        recipe: The recipe's "model" and "data" classes. None leaves the choice to an option.
    """

    def __init__(self, checkpoint: Checkpoint, given: Given, recipe: dict[str, Any]) -> None:
        self.checkpoint, self.given, self._recipe = checkpoint, given, recipe
        self._saved_names = {"model": checkpoint.model_class, "data": checkpoint.data_class}

    def same_run(self) -> Options:
        """For `--ckpt_path`."""
        saved = self.checkpoint
        for group, path in self._saved_names.items():
            owner, name = self._class(group), path.rpartition(".")[2]
            if owner and name and owner.__name__ != name:
                raise DataError(
                    f"ckpt_path {saved.location} is from a run of {name}, and this command has "
                    f"{owner.__name__}. --ckpt_path means the same run, so {START_ANEW}."
                )
        self._refuse_other_base_model()
        names = [name for name in saved.model_arguments if name not in LINKED]
        options = self._options("model", saved.model_arguments, names) | self.same_data()
        if self.given.command != "fit":
            return options
        if "optimizer_states" not in saved.content and saved.path.is_file():
            raise DataError(f"ckpt_path {saved.location} has no optimiser, so {START_ANEW}.")
        trainer = saved.config.get("trainer") or {}
        names = [name for name in trainer if name != "model_registry"]  # It would upload the run.
        general = {n: v for n, v in saved.config.items() if n in ("seed_everything", *RUN_OPTIONS)}
        return options | self._options("trainer", trainer, names) | general

    def same_data(self) -> Options:
        """The same split and batches and, unless other data is named, its place."""
        data_class, saved = self._data_class(), self.checkpoint.data_arguments
        left_out: list[str] = []
        if self.given.command != "fit":
            # A run that was not to download must not start to when it is evaluated.
            left_out += [name for name in data_class.machine_arguments if name != "download"]
            left_out += ["augment", "transform"]
        if self.has_other_data():
            left_out += [name for name in data_class.location_arguments if name not in _OF_MODEL]
            if self.given.command == "predict" and not self.given.text("data.predict_split"):
                left_out += _OF_TRAINING_DATA
        return self._options("data", saved, [name for name in saved if name not in left_out])

    def new_run(self) -> Options:
        """For `--init_from`."""
        saved, model_class = self.checkpoint, self._class("model") or L.LightningModule
        name = saved.model_class.rpartition(".")[2]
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
        if not given.text(BASE_MODEL):
            return False
        if given.origin(BASE_MODEL) == Origin.TYPED or not self._began_as_given_model():
            return True
        # The config of a run names the model that it began with.
        is_its_config = any(path.resolve() in saved.config_files for path in given.config_files)
        return bool(saved.config) and given.is_chosen(BASE_MODEL) and not is_its_config

    def _began_as_given_model(self) -> bool:
        """Whether `--model.model` is what the run began with, perhaps in a new place."""
        given, saved = self.given.text(BASE_MODEL), self.checkpoint.model_arguments.get("model")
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
                f"--{BASE_MODEL} is {self.given.text(BASE_MODEL)}, but its weights would be "
                "replaced by those of the checkpoint, which began as "
                f"{self.checkpoint.model_arguments['model']}. Give only one of the two."
            )

    def _class(self, group: str) -> type | None:
        """The recipe's, else the user's, else the checkpoint's if it is one of ours."""
        if self._recipe[group] or self.given.text(group):
            return self._recipe[group] or class_named(group, self.given.text(group))
        path, package = self._saved_names[group], PACKAGES[group]
        module, _, name = path.rpartition(".")
        ours = getattr(package, name) if name in package.__all__ else None
        if path and (ours is None or module not in ("", ours.__module__)):
            raise DataError(
                f"The checkpoint's {group} is {path}. No code is loaded on the word of a "
                f"checkpoint. If you trust that class, give its import path with --{group}."
            )
        return ours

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
            elif self.given.command == "fit" or group == "model" or name == "eval_transform":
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
            moved = is_model and self._began_as_given_model() and self.given.text(BASE_MODEL)
            return moved or self.checkpoint.locate_input(value)
        if isinstance(value, list):
            return [self._located(name, item) for item in value]
        if isinstance(value, dict):
            return {key: self._located(key, item) for key, item in value.items()}
        return self.checkpoint.locate_output(value) if name in _OUTPUT_PATHS else value


def _files(place: Any) -> Any:
    """What an argument names, however it is spelt."""
    if isinstance(place, str) and place.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            place = yaml.safe_load(place)
    return [path.resolve() for path in existing_paths(place)] or place
