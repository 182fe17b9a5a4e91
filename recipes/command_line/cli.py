"""LightningCLI as the recipes and the `datamodules` command use it.

The options come in layers, which the parser merges: the defaults, the recipe's YAML file, the
checkpoint's checked options, and then the user's own.
"""

import argparse
import json
import math
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, cast

import lightning as L
import torch
from jsonargparse import ActionYesNo
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from augment import AugmentError
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.outputs import existing_paths
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.tuning.monitor import DataWaitMonitor
from recipes import weights
from recipes.checkpoints import Checkpoint, newest_checkpoint, parameter_of
from recipes.command_line import callbacks, data_commands
from recipes.command_line.callbacks import FOLLOWS_MODEL, arguments_in
from recipes.command_line.parser import Given, Options, Parser, short_errors, typed_options
from recipes.command_line.predictions import writer_for
from recipes.command_line.saved_run import (
    BASE_MODEL,
    LINKED,
    RUN_OPTIONS,
    START_ANEW,
    SavedRun,
    known_classes,
)
from recipes.command_line.usage import check_command
from recipes.sharding import FullySharded

EVALUATIONS = ("validate", "test", "predict")
DATA_COMMANDS = ("prepare", "inspect", "tune")
COMMANDS = ("fit", *EVALUATIONS, *DATA_COMMANDS)
_WITHOUT_MODEL = ("prepare", "inspect")
DEFAULT_EPOCHS = 10
SAME_AS_MODEL = "same-as-model"
# The options that name a checkpoint, each with the commands that take it.
_CHECKPOINT_OPTIONS = {"ckpt_path": ("fit", *EVALUATIONS), "init_from": ("fit",)}
# Lightning finds these itself.
_NAMED_CHECKPOINTS = ("last", "best", "hpc")
# Options that say the same thing in two ways, each with the value that switches it off.
_ALTERNATIVES: tuple[Options, ...] = (
    {"trainer.max_epochs": None, "trainer.max_steps": -1},
    {"effective_batch_size": None, "trainer.accumulate_grad_batches": 1},
)
_PATH_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
_NOISE = (
    *(".*LeafSpec", "The dirpath has changed", r"(?s).*does not round-trip"),
    "Experiment logs directory .*evaluations.* exists",
)


@dataclass
class _RunOptions:
    """Options of the run.

    Args:
        init_from: For fit: start a new run from this checkpoint's weights.
        effective_batch_size: Samples in an optimiser step, over all devices. It sets the
            accumulation.
        lr_scaling: Scale the learning rate by effective_batch_size / lr_batch_size, or its root.
        lr_batch_size: The batch size that the learning rate is for. By default data.batch_size.
        checkpoint_minutes: How often fit saves a checkpoint to resume from.
    """

    init_from: str | None = None
    effective_batch_size: int | None = None
    lr_scaling: Literal["none", "sqrt", "linear"] = "none"
    lr_batch_size: int | None = None
    checkpoint_minutes: float = 5.0


class RecipeCLI(LightningCLI):
    """Adds checkpoints that bring their options, links from data to model, and a predictions file.

    Args:
        model_class: Left out, `--model` names it.
        datamodule_class: Left out, `--data` names it.
        script: A recipe's file. The YAML file of its name has the defaults, and the latest run is
            evaluated when no `--ckpt_path` is given.
        args: In place of `sys.argv[1:]`.

    Attributes:
        command: Such as "fit".
        given: The user's own options.
        checkpoint: That of the run which this command goes on with or evaluates.
        initial: The checkpoint from whose weights a new run starts.
    """

    def __init__(
        self,
        model_class: type[L.LightningModule] | None = None,
        datamodule_class: type[L.LightningDataModule] | None = None,
        script: str | Path | None = None,
        args: Sequence[str] | None = None,
    ) -> None:
        self.command, *self._arguments = (sys.argv[1:] if args is None else args) or ["--help"]
        check_command(self.command, COMMANDS)
        self.checkpoint: Checkpoint | None = None
        self.initial: Checkpoint | None = None
        self._recipe: dict[str, Any] = {"model": model_class, "data": datamodule_class}
        self._is_recipe = script is not None
        self._data_state: dict[str, Any] = {}
        super().__init__(
            model_class,
            datamodule_class or L.LightningDataModule,
            subclass_mode_data=datamodule_class is None,
            seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            parser_class=Parser,
            parser_kwargs={
                "prog": f"{Path(sys.argv[0]).name} {self.command}",
                "default_config_files": [Path(script).with_suffix(".yaml")] if script else [],
                "allow_abbrev": False,
                "exit_on_error": False,
            },
            save_config_callback=callbacks.RunRecord,
            auto_configure_optimizers=False,
            run=False,  # Its own commands would parse a checkpoint's values unchecked.
        )
        arguments = {name: self.config[name] for name in self._command_options}
        if self.command in DATA_COMMANDS:
            getattr(data_commands, self.command)(self, **arguments)
        else:
            method = self.fit if self.command == "fit" else getattr(self.trainer, self.command)
            method(model=self.model, datamodule=self.datamodule, **arguments)

    # Parsing.

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        model_class, is_about_data = self._recipe["model"], self.command in DATA_COMMANDS
        unused = ["ckpt_path", "weights_only"] if is_about_data else []
        if self.command not in _WITHOUT_MODEL:
            parser.add_lightning_class_args(L.Trainer, "trainer")
            parser.add_lightning_class_args(
                model_class or L.LightningModule,
                "model",
                subclass_mode=model_class is None,
                required=not is_about_data,
            )
        elif model_class:  # It is not built, but its name may choose the data's tokenizer.
            parser.add_class_arguments(
                model_class, "model", skip=set(LINKED), instantiate=False, sub_configs=True
            )
            unused += ["trainer", "init_from", *RUN_OPTIONS]
        else:
            unused += ["model", "trainer", "init_from", *RUN_OPTIONS]
        data_class = self._recipe["data"] or L.LightningDataModule
        parser.add_lightning_class_args(data_class, "data", self.subclass_mode_data)
        for name in unused:  # These are accepted so that the config of a run can be given.
            kind = dict | str | int | float | bool | None
            parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.command in DATA_COMMANDS:
            function = getattr(data_commands, self.command)
            self._command_options = parser.add_function_arguments(function, skip={"cli"})
        else:
            skip: Any = self.subcommands()[self.command]
            self._command_options = parser.add_method_arguments(L.Trainer, self.command, skip=skip)
        if self.command in _WITHOUT_MODEL:
            return
        parser.add_class_arguments(_RunOptions, instantiate=False)
        if self.command == "predict":
            text = "Where to write. By default predictions.csv, or predictions/ for masks."
            parser.add_argument("--out", type=str | None, help=text)
            switch = partial(parser.add_argument, action=ActionYesNo, nargs="?", default=False)
            switch("--probabilities", help="Also write every class's probability.")
            switch("--append", help="Add to the file's predictions, such as those of other folds.")
        group = "model.init_args" if self.subclass_mode_model else "model"
        for name in LINKED:
            if self.subclass_mode_model or parameter_of(self._recipe["model"], name):
                compute = partial(self._linked_value, name)
                compute.__name__ = name  # type: ignore[attr-defined]
                parser.link_arguments("data", f"{group}.{name}", compute, apply_on="instantiate")

    def _linked_value(self, name: str, data: Any) -> Any:
        self._restore(data)
        value = getattr(data, name) if hasattr(type(data), name) or name in vars(data) else None
        option = f"model.{name}"
        if option in self.given.chosen and self.given.values.get(option) not in (None, value):
            raise DataError(f"--{option} comes from the data, which gives {value}. Leave it out.")
        return value

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        typed = typed_options(self._arguments)
        for name, commands in _CHECKPOINT_OPTIONS.items():
            if name in typed and self.command not in commands:
                raise DataError(
                    f"--{name} is for {', '.join(commands)}. To use a run's options for "
                    f"{self.command}, give its config.yaml."
                )
        saved = self._named_checkpoint(typed)
        # The parser can read an option such as `--data.root` only once it knows the class.
        classes = known_classes(saved, self._recipe) if saved else {}
        with short_errors(parser, classes | typed):
            self.given = Given(parser, [*_as_arguments(classes), *self._arguments])
            saved = saved or self._named_checkpoint(self.given.values)
            self._inherited = self._inherit_from(saved) if saved else self._inherit_from_newest()
            below, above = _as_arguments(self._inherited), _as_arguments(self._switched_off())
            self.config = parser.parse_args([*below, *self._arguments, *above])
        self.save_config_kwargs["config_files"] = self.given.config_files
        # A run's config has the option that it was started with, which a typed one replaces.
        if saved or self.checkpoint:
            self.config.ckpt_path = self.checkpoint and self.checkpoint.location
            self.config.init_from = self.initial and self.initial.location
        if self.config.weights_only is None:  # Lightning would unpickle anything from a URL.
            self.config.weights_only = True

    def _named_checkpoint(self, options: Options) -> Checkpoint | None:
        named = [
            name
            for name, commands in _CHECKPOINT_OPTIONS.items()
            if self.command in commands and options.get(name) not in (None, "", "null")
        ]
        if len(named) > 1:
            raise DataError(f"Give --ckpt_path to go on with a run, or {START_ANEW}, but not both.")
        if named and options[named[0]] not in _NAMED_CHECKPOINTS:
            return Checkpoint(options[named[0]], named[0])
        return None

    def _inherit_from(self, checkpoint: Checkpoint) -> Options:
        run = SavedRun(checkpoint, self.given, self.command, self._recipe)
        if checkpoint.argument == "init_from":
            self.initial = checkpoint
            return run.new_run()
        self.checkpoint, self._data_state = checkpoint, checkpoint.data_state
        return run.same_run()

    def _inherit_from_newest(self) -> Options:
        """Without `--ckpt_path`, a recipe evaluates its latest run."""
        values = self.given.values
        if not self._is_recipe or self.command not in EVALUATIONS or values.get("ckpt_path"):
            return {}
        root = Path(values.get("trainer.default_root_dir") or ".").expanduser()
        newest = newest_checkpoint(root, self._recipe["data"].__name__)
        if newest is None:
            rank_zero_info(f"There is no checkpoint under {root / 'lightning_logs'}.")
            return {}
        run = SavedRun(newest, self.given, self.command, self._recipe)
        if run.is_only_for_its_data():
            rank_zero_info(f"The model is as named. Only the data is taken from {newest.path}")
            self._data_state = {} if run.has_other_data() else newest.data_state
            return run.same_data()
        rank_zero_info(f"The newest checkpoint is {newest.path}")
        return self._inherit_from(newest)

    def _switched_off(self) -> Options:
        """The options that must give way to the user's own, wherever they come from."""
        given, off = self.given, {}
        for pair in _ALTERNATIVES if self.command == "fit" else ():
            for name, other in permutations(pair):
                is_new = given.values.get(name) not in (None, pair[name], self._inherited.get(name))
                if is_new and name in given.chosen and other not in given.chosen:
                    off[other] = pair[other]
        # Released configs list "dataset", which was the default, and for torchvision meant "unit".
        scaling = given.values.get("data.normalize"), given.values.get("data.target_format")
        if scaling == ("dataset", "torchvision") and "data.normalize" not in given.chosen:
            off["data.normalize"] = None
        return off

    # Building the run.

    def instantiate_classes(self) -> None:
        if self.command in _WITHOUT_MODEL or self.config.model is None:
            self.model, self.datamodule = None, self.parser.instantiate(self.config).data
            return
        super().instantiate_classes()
        if self.model.hparams:  # With this, a checkpoint can tell any command its model.
            kind = type(self.model)
            self.model.hparams["_class_path"] = f"{kind.__module__}.{kind.__name__}"
        if isinstance(self.datamodule, BaseDataModule):
            self._restore(self.datamodule)
            self._follow_weights(self.datamodule)
            if self.checkpoint:
                self._follow_checkpoint(self.datamodule, self.checkpoint)
        if self.initial and "model.init_from" not in self._inherited:
            weights.start_from(self.initial, self.model, self.datamodule)

    def _restore(self, data: Any) -> None:
        """Lightning restores the DataModule only later, but the model must fit the checkpoint."""
        state, self._data_state = self._data_state, {}
        if state and isinstance(data, BaseDataModule):
            data.load_state_dict(state)

    def _follow_weights(self, data: Any) -> None:
        """Show trained weights the normalisation and the evaluation view that they know."""
        wanted: Options = dict(getattr(self.model, "pretrained_view", {}))
        if source := self.checkpoint or self.initial:
            has_images = "image_size" in source.data_state.get("facts", ())
            wanted = dict(source.data_arguments) if has_images else {}
        given = data.given_arguments
        has_own_view = given.get("eval_transform") is not None
        for name in ("normalize",) if has_own_view else FOLLOWS_MODEL:
            if name not in given or wanted.get(name, given[name]) == given[name]:
                continue
            # Where the whole image is to count, the weights' own crop would cut some of it off.
            is_other_view = name == "crop_pct" and data.resize != (wanted.get("resize") or "crop")
            if self._is_open(name, given[name]) and not is_other_view:
                setattr(data, name, wanted[name])
                rank_zero_info(f"As the trained weights expect: {name} {wanted[name]}")

    def _is_open(self, name: str, value: Any) -> bool:
        if value is not None and f"data.{name}" in self.given.chosen:
            return False
        if value is not None and self.given.repeats_run:
            # What an earlier run used is repeated, unless it was meant for another network.
            return "model.network" in self.given.chosen
        return value == FOLLOWS_MODEL[name]

    def _follow_checkpoint(self, data: Any, checkpoint: Checkpoint) -> None:
        # A path that is only spelt otherwise is no change. The data's fingerprint still counts.
        saved = checkpoint.data_arguments
        moved = [n for n in saved if self._inherited.get(f"data.{n}", saved[n]) != saved[n]]
        data.location_arguments = (*data.location_arguments, *moved)
        seed = self.config.seed_everything
        is_given = "seed_everything" in self.given.values and seed is not False
        follows_it = self.command == "fit" and data.given_arguments["seed"] is None
        if is_given and follows_it and seed != checkpoint.data_state.get("seed", seed):
            data.seed = seed  # Or the checkpoint's would go first.

    def instantiate_trainer(self, **overrides: Any) -> L.Trainer:
        given = self.config.trainer
        if given.max_epochs is None and given.max_steps == -1:
            overrides["max_epochs"] = DEFAULT_EPOCHS
        if given.precision is None and not given.plugins:
            overrides["precision"] = self.mixed_precision(given.accelerator)
        if given.logger is None:
            overrides["logger"] = self._logger(given.default_root_dir or ".")
        try:
            trainer: Any = super().instantiate_trainer(**overrides)
        except ValueError as error:
            raise DataError(f"A --trainer option is wrong. {error}") from error
        is_sharded = self.checkpoint and self.checkpoint.path.is_dir()
        reads_plainly = isinstance(trainer.strategy, FullySharded)
        if is_sharded and not (reads_plainly or "trainer.strategy" in self.given.chosen):
            raise DataError(
                f"ckpt_path {self.config.ckpt_path} is sharded. Give --trainer.strategy fsdp2, "
                "which reads only its tensors. Lightning's strategies would unpickle all of it."
            )
        if self.command == "predict":
            inputs = [*getattr(self.datamodule, "input_paths", []), *self.given.config_files]
            inputs += existing_paths(self.config.ckpt_path)
            trainer.callbacks.append(writer_for(self.config, self.model, inputs))
        if not any(isinstance(callback, DataWaitMonitor) for callback in trainer.callbacks):
            trainer.callbacks.append(DataWaitMonitor())
        if self.command in EVALUATIONS and not self.config.ckpt_path and not self._names_weights():
            rank_zero_warn("No --ckpt_path was given, so the model has only its initial weights.")
        return trainer

    def _logger(self, root: str) -> CSVLogger | bool:
        """A fit gets a new version folder. An evaluation writes into that of its run."""
        if self.command not in EVALUATIONS:
            return find_spec("tensorboard") is not None or CSVLogger(root)
        folder = os.path.join(root, "lightning_logs")
        if self.checkpoint and self.checkpoint.path.exists():
            run = self.checkpoint.path.resolve().parent.parent
            if (run / "hparams.yaml").is_file() and os.access(run, os.W_OK):
                folder = str(run)
        return CSVLogger(folder, "evaluations", self.command)

    def _names_weights(self) -> bool:
        """Whether the user has named a trained model or an adapter, which needs no checkpoint."""
        is_named = any(map(self.given.values.get, (BASE_MODEL, "model.adapter")))
        return is_named and not arguments_in(self.config, "model").get("from_config")

    def mixed_precision(self, accelerator: Any) -> str | None:
        if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
            return None
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bf16 else "16-mixed"

    # Training.

    def fit(self, **arguments: Any) -> None:
        trainer: Any = self.trainer
        if batch_size := getattr(self.datamodule, "batch_size", None):
            self._set_step_size(batch_size)
        elif self.config.effective_batch_size or self.config.lr_scaling != "none":
            raise DataError("effective_batch_size and lr_scaling need data with a batch_size.")
        minutes = checks.number("checkpoint_minutes", self.config.checkpoint_minutes)
        saver = callbacks.SaveForResume(minutes)
        trainer.callbacks.append(callbacks.RequireSteps())
        if trainer.checkpoint_callback and not trainer.fast_dev_run:
            trainer.callbacks.append(saver)
        try:
            trainer.fit(**arguments)
        except SIGTERMException:  # Its own exit status would say that the run had finished.
            sys.exit(128 + (saver.stopped_by or signal.SIGTERM))

    def _set_step_size(self, batch_size: int) -> None:
        """Set the Trainer's accumulation and the model's learning rate, and print them."""
        options, trainer, model = self.config, self.trainer, cast(Any, self.model)
        devices, batches = trainer.world_size, trainer.accumulate_grad_batches
        if options.effective_batch_size is not None:
            wanted = checks.whole_number("effective_batch_size", options.effective_batch_size)
            needed = math.ceil(wanted / (batch_size * devices))
            if wanted % (batch_size * devices):
                raise DataError(
                    f"effective_batch_size {wanted} is not a multiple of batch_size {batch_size} x "
                    f"{devices} devices. Change batch_size, or use {needed * batch_size * devices}."
                )
            is_chosen = "trainer.accumulate_grad_batches" in self.given.chosen
            if is_chosen and batches not in (1, needed):
                raise DataError("Give effective_batch_size or accumulate_grad_batches, not both.")
            batches = trainer.accumulate_grad_batches = needed
        effective = batch_size * batches * devices
        line = f"batch x accumulation x devices: {batch_size} x {batches} x {devices} = {effective}"
        if options.lr_scaling != "none":
            if not isinstance(getattr(model, "lr", None), float):
                raise DataError("lr_scaling needs a model that keeps its learning rate in `lr`.")
            tuned = checks.optional_whole_number("lr_batch_size", options.lr_batch_size)
            ratio = effective / (tuned or batch_size)
            model.lr *= math.sqrt(ratio) if options.lr_scaling == "sqrt" else ratio
            line += f", learning rate {model.lr:g}"
        if trainer.is_global_zero:
            print(line, flush=True)


def _as_arguments(options: Options) -> list[str]:
    texts = (v if isinstance(v, str) else json.dumps(v, default=str) for v in options.values())
    return [f"--{name}={text}" for name, text in zip(options, texts, strict=True)]


def run(*arguments: Any, cli: type[RecipeCLI] = RecipeCLI, **options: Any) -> None:
    """Run the command line. Errors that the user can fix end it with a message alone."""
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are for Lightning.
    try:
        with warnings.catch_warnings():
            for noise in _NOISE:
                warnings.filterwarnings("ignore", noise)
            cli(*arguments, **options)
    except ValueError as error:
        cause: BaseException | None = error  # The parser wraps what constructors raise.
        while cause is not None and not isinstance(cause, DataError | AugmentError):
            cause = cause.__cause__
        if cause is None:
            raise
        sys.exit("error: " + printable(cause, keep="\n"))
    except (MisconfigurationException, *_PATH_ERRORS) as error:
        sys.exit("error: " + printable(error, keep="\n"))
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        first = " ".join(str(error).split("\n\t")[1:2])
        sys.exit(printable(f"error: The checkpoint does not fit. {first:.300} Or {START_ANEW}."))
    except KeyboardInterrupt:
        sys.exit(130)
