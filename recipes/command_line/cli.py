"""LightningCLI as the recipes and the `datamodules` command use it."""

import argparse
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import lightning as L
import torch
import yaml
from jsonargparse import ArgumentError
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.outputs import existing_paths
from datamodules.errors import DataError
from datamodules.tuning.monitor import DataWaitMonitor
from datamodules.tuning.search import claim_config, tune
from recipes.command_line import accumulation, mistakes, predict_options, saved_options
from recipes.command_line.checkpoints import Checkpoint, newest_checkpoint
from recipes.command_line.overrides import CommandLineOverrides
from recipes.command_line.preemption import SaveForResume
from recipes.command_line.pretrained_inputs import adapt_data
from recipes.command_line.run_record import RunRecord
from recipes.command_line.saved_options import LINKED, RUN_OPTIONS, SavedOptions
from recipes.command_line.trainer import RecipeTrainer

DATA_COMMANDS = ("prepare", "inspect", "tune")
EVALUATIONS = ("validate", "test", "predict")
DEFAULT_EPOCHS = 10
# Lightning finds these itself.
_NAMED_CHECKPOINTS = ("last", "best", "hpc")


class RecipeCLI(LightningCLI):
    """Adds links from data to model, accumulation, mixed precision and a predictions file.

    Args:
        model_class: Left out, `--model` names it.
        datamodule_class: Left out, `--data` names it.
        defaults: A YAML file of defaults for every command.
        args: In place of `sys.argv[1:]`.
        use_newest_checkpoint: Evaluate the latest run when no `--ckpt_path` is given.
    """

    def __init__(
        self,
        model_class: type[L.LightningModule] | None = None,
        datamodule_class: type[L.LightningDataModule] | None = None,
        defaults: Path | None = None,
        args: Sequence[str] | None = None,
        use_newest_checkpoint: bool = False,
        **options: Any,
    ) -> None:
        self.typed = CommandLineOverrides(sys.argv[1:] if args is None else args)
        self.checkpoint: Checkpoint | None = None
        self._fixed_model, self._fixed_data = model_class, datamodule_class
        self._use_newest_checkpoint = use_newest_checkpoint
        self._saved: SavedOptions | None = None
        self._ckpt_path: str | None = None
        tunes_data = self.typed.command == "tune" and not (model_class or self.typed.has_model)
        self._data_only = self.typed.command in ("prepare", "inspect") or tunes_data
        files = {"default_config_files": [str(defaults)] if defaults else []}
        super().__init__(
            model_class,
            datamodule_class or L.LightningDataModule,
            subclass_mode_data=datamodule_class is None,
            trainer_class=RecipeTrainer,
            seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            parser_kwargs={"exit_on_error": False} | {n: dict(files) for n in self.subcommands()},
            save_config_callback=RunRecord,
            save_config_kwargs={"config_files": self.typed.config_files},
            auto_configure_optimizers=False,
            **options,
        )

    @property
    def options(self) -> Any:
        """The parsed options of the command."""
        return self.config[self.config.subcommand]

    # Parsing.

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        known = LightningCLI.subcommands() | {n: {"model", "datamodule"} for n in DATA_COMMANDS}
        # Each command's parser takes a while to build, so only the one in use is.
        command = self.typed.command
        return {command: known[command]} if command in known else known

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if not self._data_only:
            return super().add_core_arguments_to_parser(parser)
        data_class = self._fixed_data or L.LightningDataModule
        parser.add_lightning_class_args(data_class, "data", self.subclass_mode_data)
        # These are accepted so that the config of a run can be given.
        for unused in ("trainer", "model", "ckpt_path", "weights_only", *RUN_OPTIONS):
            kind = dict | str | int | float | bool | None
            parser.add_argument(f"--{unused}", type=kind, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._data_only:
            return
        accumulation.add_options(parser)
        parser.add_argument(
            "--checkpoint_minutes",
            type=float,
            default=5.0,
            help="How often fit saves a checkpoint to resume from, besides the Trainer's own.",
        )
        if self.typed.command == "predict":
            predict_options.add_options(parser)
        takes = inspect.signature(self._fixed_model).parameters if self._fixed_model else LINKED
        group = "model.init_args" if self.subclass_mode_model else "model"
        for name in LINKED:
            if name in takes:
                compute = partial(self._linked_value, name)
                compute.__name__ = name  # type: ignore[attr-defined]
                parser.link_arguments("data", f"{group}.{name}", compute, apply_on="instantiate")

    def _linked_value(self, name: str, data: Any) -> Any:
        # Lightning restores the DataModule only later, but the model must fit the checkpoint.
        if self.checkpoint and self.checkpoint.data_state and isinstance(data, BaseDataModule):
            data.load_state_dict(self.checkpoint.data_state)
        value = getattr(data, name) if hasattr(type(data), name) or name in vars(data) else None
        option = f"model.{name}"
        typed = self.typed.values[option] if option in self.typed.chosen else None
        if typed is not None and yaml.safe_load(str(typed)) != value:
            raise DataError(f"--{option} comes from the data, which gives {value}. Leave it out.")
        return value

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        typed = self.typed
        self._saved = self._find_saved_options()
        arguments = [*(self._saved.arguments() if self._saved else []), *typed.options]
        try:
            self.config = parser.parse_args([typed.command, *arguments] if typed.command else [])
        except ArgumentError as error:
            in_use = self._subcommand_parsers.get(str(typed.command), parser)
            given = (self._saved.values if self._saved else {}) | typed.values
            mistakes.exit_for_bad_option(str(error), [*in_use.get_defaults().keys()], given)
        if self._saved:
            self._saved.check(self.options)
        # It is held back for now, or LightningCLI would let the checkpoint override what was typed.
        path = self.options.pop("ckpt_path", None)
        self._ckpt_path = str(self.checkpoint.path) if self.checkpoint else path

    def _find_saved_options(self) -> SavedOptions | None:
        """Also sets `checkpoint`, if the model's weights are to come from one."""
        typed, path = self.typed, self.typed.ckpt_path
        if typed.command in DATA_COMMANDS and "ckpt_path" in typed.on_command_line:
            raise DataError(f"{typed.command} reads no checkpoint. Give its run's config.yaml.")
        if typed.command in DATA_COMMANDS or path in _NAMED_CHECKPOINTS or "://" in str(path):
            return None
        if path:
            self.checkpoint = Checkpoint(path)
            saved_options.refuse_other_base_model(typed, self.checkpoint)
        elif self._use_newest_checkpoint and self._fixed_data and typed.command in EVALUATIONS:
            newest = newest_checkpoint(typed.root, self._fixed_data.__name__)
            if newest and saved_options.names_model_to_evaluate(typed, newest):
                rank_zero_info(f"The model is as named. Only the data is taken from {newest.path}")
                return SavedOptions(newest, typed, None, self._fixed_data, with_model=False)
            rank_zero_info(
                f"The newest checkpoint is {newest.path}" if newest else "There is no checkpoint."
            )
            self.checkpoint = newest
        if self.checkpoint is None:
            return None
        return SavedOptions(self.checkpoint, typed, self._fixed_model, self._fixed_data)

    # Building the run.

    def instantiate_classes(self) -> None:
        if self.subcommand not in DATA_COMMANDS:
            self.options["ckpt_path"] = self._ckpt_path
        if self._data_only:
            self.config_init = self.parser.instantiate_classes(self.config)
            self.model, self.datamodule = None, self.config_init[self.subcommand].get("data")
            self.trainer = cast(L.Trainer, RecipeTrainer)  # Its data commands are static.
            return
        super().instantiate_classes()
        if self.model.hparams:  # With this, a checkpoint can tell any command its model.
            kind = type(self.model)
            self.model.hparams["_class_path"] = f"{kind.__module__}.{kind.__name__}"
        adapt_data(self.datamodule, self.model, self.typed, self.checkpoint)
        if self._saved and isinstance(self.datamodule, BaseDataModule):
            self._adapt_data_to_checkpoint(self.datamodule, self._saved)

    def _adapt_data_to_checkpoint(self, data: Any, saved: SavedOptions) -> None:
        # A path that is only spelt otherwise is no change. The data's fingerprint still counts.
        data.location_arguments = (*data.location_arguments, *saved.relocated)
        seed, state = self.options.seed_everything, saved.checkpoint.data_state or {}
        is_typed = "seed_everything" in self.typed.values and seed is not False
        follows_it = self.subcommand == "fit" and data.given_arguments["seed"] is None
        if is_typed and follows_it and seed != state.get("seed", seed):
            data.seed = seed  # Or the checkpoint's would go first.

    def instantiate_trainer(self, **overrides: Any) -> L.Trainer:
        given = self.options.trainer
        if given.max_epochs is None and given.max_steps == -1:
            overrides["max_epochs"] = DEFAULT_EPOCHS
        if given.precision is None and not given.plugins:
            overrides["precision"] = self.mixed_precision(given.accelerator)
        if given.logger is None:  # Lightning's own choice without TensorBoard, less its warning.
            has_tensorboard = find_spec("tensorboard") is not None
            overrides["logger"] = has_tensorboard or CSVLogger(given.default_root_dir or ".")
        try:
            trainer = super().instantiate_trainer(**overrides)
        except ValueError as error:
            raise DataError(f"A --trainer option is wrong. {error}") from error
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self.subcommand == "predict":
            callbacks.append(predict_options.writer_for(self.options, self.model, self._inputs()))
        if not any(isinstance(callback, DataWaitMonitor) for callback in callbacks):
            callbacks.append(DataWaitMonitor())
        if self.subcommand in EVALUATIONS and not self._ckpt_path and not self._names_weights():
            rank_zero_warn("No --ckpt_path was given, so the model has only its initial weights.")
        return trainer

    def _names_weights(self) -> bool:
        """Whether the user has named a trained model or an adapter, which needs no checkpoint."""
        is_named = any(map(self.typed.values.get, (saved_options.BASE_MODEL, "model.adapter")))
        return is_named and not saved_options.parsed_value(self.options, "model.from_config")

    def _inputs(self) -> list[Path]:
        data_paths = getattr(self.datamodule, "input_paths", [])
        return [*data_paths, *self.typed.config_files, *existing_paths(self._ckpt_path)]

    def mixed_precision(self, accelerator: Any) -> str | None:
        if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
            return None
        return (
            "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        )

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
        batch_size = getattr(self.datamodule, "batch_size", None)
        is_recorded = "trainer.accumulate_grad_batches" in self.typed.recorded
        accumulation.apply_options(self.options, trainer, self.model, batch_size, is_recorded)
        saver = SaveForResume(checks.number("checkpoint_minutes", self.options.checkpoint_minutes))
        if trainer.checkpoint_callback and not trainer.fast_dev_run:
            trainer.callbacks.append(saver)
        try:
            trainer.fit(**arguments)
        except SIGTERMException:  # Its own exit status would say that the run had finished.
            sys.exit(128 + (saver.stopped_by or signal.SIGTERM))


def run(*arguments: Any, cli: type[RecipeCLI] = RecipeCLI, **options: Any) -> None:
    """Run the command line. Errors that the user can mend end it with a message alone."""
    for noise in (".*LeafSpec", "The dirpath has changed", r"(?s).*does not round-trip"):
        warnings.filterwarnings("ignore", noise)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are for Lightning.
    with mistakes.without_tracebacks():
        cli(*arguments, **options)
