"""LightningCLI as the recipes and the `datamodules` command use it."""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, cast

import lightning as L
import torch
import yaml
from jsonargparse import ActionYesNo, ArgumentError, Namespace
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.outputs import existing_paths
from datamodules.errors import DataError
from datamodules.preparing.credentials import without_credentials_in
from datamodules.tuning.monitor import DataWaitMonitor
from datamodules.tuning.search import claim_config, tune
from recipes import weights
from recipes.checkpoints import Checkpoint, newest_checkpoint, parameter_of
from recipes.command_line import callbacks, mistakes
from recipes.command_line.callbacks import FOLLOWS_MODEL, arguments_in
from recipes.command_line.options import (
    BASE_MODEL,
    LINKED,
    RUN_OPTIONS,
    START_ANEW,
    Given,
    Options,
    Origin,
    SavedRun,
)
from recipes.command_line.predictions import writer_for
from recipes.command_line.trainer import RecipeTrainer
from recipes.sharding import FullySharded

DATA_COMMANDS = ("prepare", "inspect", "tune")
EVALUATIONS = ("validate", "test", "predict")
DEFAULT_EPOCHS = 10
SAME_AS_MODEL = "same-as-model"
# Lightning finds these itself.
_NAMED_CHECKPOINTS = ("last", "best", "hpc")
# The optimiser's saved state would silently replace other values of these.
_IN_OPTIMIZER_STATE = ("lr", "learning_rate", "weight_decay", "momentum", "betas")
_SETUP_FILES = {"config.yaml", "hparams.yaml"}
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
        self.given = given = Given(sys.argv[1:] if args is None else args)
        self.checkpoint: Checkpoint | None = None
        self.initial: Checkpoint | None = None
        self._recipe: dict[str, Any] = {"model": model_class, "data": datamodule_class}
        self._is_recipe = script is not None
        self._data_state: dict[str, Any] = {}
        self._inherited: Options = {}
        self._ckpt_path: str | None = None
        tunes_data = given.command == "tune" and not (model_class or given.text("model"))
        self._data_only = given.command in ("prepare", "inspect") or tunes_data
        defaults = [str(Path(script).with_suffix(".yaml"))] if script else []
        each = {"default_config_files": defaults, "allow_abbrev": False}
        super().__init__(
            model_class,
            datamodule_class or L.LightningDataModule,
            subclass_mode_data=datamodule_class is None,
            trainer_class=RecipeTrainer,
            seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            parser_class=_Parser,
            parser_kwargs={"exit_on_error": False} | {n: dict(each) for n in self.subcommands()},
            save_config_callback=callbacks.RunRecord,
            save_config_kwargs={"config_files": given.config_files},
            auto_configure_optimizers=False,
        )

    @property
    def options(self) -> Any:
        """The parsed options of the command."""
        return self.config[self.config.subcommand]

    # Parsing.

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        known = LightningCLI.subcommands() | {n: {"model", "datamodule"} for n in DATA_COMMANDS}
        # Each command's parser takes a while to build, so only the one in use is.
        command = self.given.command
        return {command: known[command]} if command in known else known

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if not self._data_only:
            return super().add_core_arguments_to_parser(parser)
        data_class = self._recipe["data"] or L.LightningDataModule
        parser.add_lightning_class_args(data_class, "data", self.subclass_mode_data)
        # These are accepted so that the config of a run can be given.
        for unused in ("trainer", "model", "ckpt_path", "weights_only", "init_from", *RUN_OPTIONS):
            kind = dict | str | int | float | bool | None
            parser.add_argument(f"--{unused}", type=kind, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._data_only:
            return
        parser.add_class_arguments(_RunOptions, instantiate=False)
        if self.given.command == "predict":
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
        typed = self.given.text(option) if self.given.is_chosen(option) else None
        if typed is not None and yaml.safe_load(typed) != value:
            raise DataError(f"--{option} comes from the data, which gives {value}. Leave it out.")
        return value

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        given = self.given
        self._inherited = self._options_from_checkpoint()
        arguments = given.over(self._inherited)
        try:
            self.config = parser.parse_args([given.command, *arguments] if given.command else [])
        except ArgumentError as error:
            known = self._subcommand_parsers.get(str(given.command), parser).get_defaults().keys()
            mistakes.exit_for_bad_option(str(error), [*known], self._inherited | given.values)
        # It is held back for now, or LightningCLI would parse the checkpoint's values unchecked.
        path = self.options.pop("ckpt_path", None)
        self._ckpt_path = self.checkpoint.location if self.checkpoint else path
        if self.initial:
            self._ckpt_path = None
        elif self.checkpoint and given.command == "fit":
            self._refuse_other_optimizer_settings(self.checkpoint)

    def _options_from_checkpoint(self) -> Options:
        given = self.given
        path, initial = given.text("ckpt_path"), given.text("init_from")
        # A run's config has the option that it was started with, and the typed one goes first.
        of_path, of_initial = given.origin("ckpt_path"), given.origin("init_from")
        if given.command in DATA_COMMANDS:
            if Origin.TYPED in (of_path, of_initial):
                raise DataError(f"{given.command} reads no checkpoint. Give its run's config.yaml.")
            return {}
        if initial and given.command != "fit":
            if of_initial == Origin.TYPED:
                raise DataError(f"--init_from is for fit. Give {given.command} a --ckpt_path.")
        elif initial and (not path or of_initial > of_path):
            self.initial = Checkpoint(initial, "init_from")
            return SavedRun(self.initial, given, self._recipe).new_run()
        elif initial and of_initial == of_path >= Origin.FILE:
            raise DataError(f"Give --ckpt_path to go on with a run, or {START_ANEW}, but not both.")
        found = Checkpoint(path) if path and path not in _NAMED_CHECKPOINTS else None
        if not path and self._is_recipe and given.command in EVALUATIONS:
            root = Path(given.text("trainer.default_root_dir") or ".").expanduser()
            found = newest_checkpoint(root, self._recipe["data"].__name__)
            if found is None:
                rank_zero_info(f"There is no checkpoint under {root / 'lightning_logs'}.")
        if found is None:
            return {}
        run = SavedRun(found, given, self._recipe)
        if not path and run.is_only_for_its_data():
            rank_zero_info(f"The model is as named. Only the data is taken from {found.path}")
            self._data_state = {} if run.has_other_data() else found.data_state
            return run.same_data()
        if not path:
            rank_zero_info(f"The newest checkpoint is {found.path}")
        self.checkpoint, self._data_state = found, found.data_state
        return run.same_run()

    def _refuse_other_optimizer_settings(self, checkpoint: Checkpoint) -> None:
        then = checkpoint.config | {f"model.{n}": v for n, v in checkpoint.model_arguments.items()}
        names = [*(f"model.{name}" for name in _IN_OPTIMIZER_STATE), "lr_scaling", "lr_batch_size"]
        if then.get("lr_scaling", "none") != "none":
            names.append("effective_batch_size")
        now = Namespace(**vars(self.options) | {"model": arguments_in(self.options, "model")})
        for name in names:
            # A run's config leaves open what the model chose for itself.
            is_given = name in self.given.values and now.get(name) is not None
            if is_given and json.dumps(now[name]) != json.dumps(then.get(name, now[name])):
                raise DataError(
                    f"{name} is {now[name]}, but the checkpoint's optimiser would go on with that "
                    f"of its run ({then[name]}). Leave {name} out, or {START_ANEW}."
                )

    # Building the run.

    def instantiate_classes(self) -> None:
        if self._data_only:
            self.config_init = self.parser.instantiate(self.config)
            self.model, self.datamodule = None, self.config_init[self.subcommand].get("data")
            self.trainer = cast(L.Trainer, RecipeTrainer)  # Its data commands are static.
            return
        if self.subcommand != "tune":
            self.options.ckpt_path = self._ckpt_path
            if self.options.weights_only is None:  # Lightning would unpickle anything from a URL.
                self.options.weights_only = True
        super().instantiate_classes()
        if self.model.hparams:  # With this, a checkpoint can tell any command its model.
            kind = type(self.model)
            self.model.hparams["_class_path"] = f"{kind.__module__}.{kind.__name__}"
        self._restore(self.datamodule)
        self._follow_weights(self.datamodule)
        if self.checkpoint and isinstance(self.datamodule, BaseDataModule):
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
        given = getattr(data, "given_arguments", {"normalize": getattr(data, "normalize", None)})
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
        origin = self.given.origin(f"data.{name}")
        if value is not None and origin >= Origin.RECORDED:
            # What an earlier run used is repeated, unless it was meant for another network.
            return origin == Origin.RECORDED and self.given.is_chosen("model.network")
        return value == FOLLOWS_MODEL[name]

    def _follow_checkpoint(self, data: Any, checkpoint: Checkpoint) -> None:
        # A path that is only spelt otherwise is no change. The data's fingerprint still counts.
        saved = checkpoint.data_arguments
        moved = [n for n in saved if self._inherited.get(f"data.{n}", saved[n]) != saved[n]]
        data.location_arguments = (*data.location_arguments, *moved)
        seed = self.options.seed_everything
        is_given = "seed_everything" in self.given.values and seed is not False
        follows_it = self.subcommand == "fit" and data.given_arguments["seed"] is None
        if is_given and follows_it and seed != checkpoint.data_state.get("seed", seed):
            data.seed = seed  # Or the checkpoint's would go first.

    def instantiate_trainer(self, **overrides: Any) -> L.Trainer:
        given = self.options.trainer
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
        if is_sharded and not (reads_plainly or self.given.is_chosen("trainer.strategy")):
            raise DataError(
                f"ckpt_path {self._ckpt_path} is sharded. Give --trainer.strategy fsdp2, which "
                "reads only its tensors. Lightning's strategies would unpickle whatever it holds."
            )
        if self.subcommand == "predict":
            inputs = [*getattr(self.datamodule, "input_paths", []), *self.given.config_files]
            inputs += existing_paths(self._ckpt_path)
            trainer.callbacks.append(writer_for(self.options, self.model, inputs))
        if not any(isinstance(callback, DataWaitMonitor) for callback in trainer.callbacks):
            trainer.callbacks.append(DataWaitMonitor())
        if self.subcommand in EVALUATIONS and not self._ckpt_path and not self._names_weights():
            rank_zero_warn("No --ckpt_path was given, so the model has only its initial weights.")
        return trainer

    def _logger(self, root: str) -> CSVLogger | bool:
        """A fit gets a new version folder. An evaluation writes into that of its run."""
        if self.subcommand not in EVALUATIONS:
            return find_spec("tensorboard") is not None or CSVLogger(root)
        folder = os.path.join(root, "lightning_logs")
        if self.checkpoint and self.checkpoint.path.exists():
            run = self.checkpoint.path.resolve().parent.parent
            if (run / "hparams.yaml").is_file() and os.access(run, os.W_OK):
                folder = str(run)
        return CSVLogger(folder, "evaluations", self.subcommand)

    def _names_weights(self) -> bool:
        """Whether the user has named a trained model or an adapter, which needs no checkpoint."""
        is_named = any(map(self.given.text, (BASE_MODEL, "model.adapter")))
        return is_named and not arguments_in(self.options, "model").get("from_config")

    def mixed_precision(self, accelerator: Any) -> str | None:
        if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
            return None
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bf16 else "16-mixed"

    # The commands.

    def tune(self, model: Any, datamodule: Any, out: str, seconds: float) -> None:
        options, per_device, path = {}, None, claim_config(out)
        if model is not None:
            options = {"accelerator": self.trainer.accelerator, "precision": self.trainer.precision}
            if effective := self.options.effective_batch_size:
                per_device = max(effective // self.trainer.world_size, 1)
        print(tuning := tune(datamodule, model, seconds, options, per_device))
        tuning.write(path, self.options.data.get("class_path"))

    def fit(self, **arguments: Any) -> None:
        trainer: Any = self.trainer
        if batch_size := getattr(self.datamodule, "batch_size", None):
            self._set_step_size(batch_size)
        elif self.options.effective_batch_size or self.options.lr_scaling != "none":
            raise DataError("effective_batch_size and lr_scaling need data with a batch_size.")
        minutes = checks.number("checkpoint_minutes", self.options.checkpoint_minutes)
        saver = callbacks.SaveForResume(minutes)
        trainer.callbacks.append(callbacks.RequireSteps())
        if trainer.checkpoint_callback and not trainer.fast_dev_run:
            trainer.callbacks.append(saver)
        folder = Path(getattr(trainer.logger, "log_dir", None) or ".")
        is_new = not folder.exists()
        try:
            trainer.fit(**arguments)
        except DataError:
            # A run that was refused before it had any result gives its version number back.
            if is_new and {path.name for path in folder.glob("*")} <= _SETUP_FILES:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        except SIGTERMException:  # Its own exit status would say that the run had finished.
            sys.exit(128 + (saver.stopped_by or signal.SIGTERM))

    def _set_step_size(self, batch_size: int) -> None:
        """Set the Trainer's accumulation and the model's learning rate, and print them."""
        options, trainer, model = self.options, self.trainer, cast(Any, self.model)
        devices, batches = trainer.world_size, trainer.accumulate_grad_batches
        if options.effective_batch_size is not None:
            wanted = checks.whole_number("effective_batch_size", options.effective_batch_size)
            needed = math.ceil(wanted / (batch_size * devices))
            if wanted % (batch_size * devices):
                raise DataError(
                    f"effective_batch_size {wanted} is not a multiple of batch_size {batch_size} x "
                    f"{devices} devices. Change batch_size, or use {needed * batch_size * devices}."
                )
            is_chosen = self.given.is_chosen("trainer.accumulate_grad_batches")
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


class _Parser(LightningArgumentParser):
    """Whatever it prints or saves has no credentials."""

    def dump(self, namespace: Namespace, *arguments: Any, **options: Any) -> str:
        bare = namespace.clone()
        for key, value in namespace.items():
            bare[key] = without_credentials_in(key.rpartition(".")[2], value)
        return super().dump(bare, *arguments, **options)


def run(*arguments: Any, cli: type[RecipeCLI] = RecipeCLI, **options: Any) -> None:
    """Run the command line. Errors that the user can fix end it with a message alone."""
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are for Lightning.
    with warnings.catch_warnings(), mistakes.without_tracebacks():
        for noise in _NOISE:
            warnings.filterwarnings("ignore", noise)
        cli(*arguments, **options)
