"""LightningCLI as the recipes and the `datamodules` command use it."""

import argparse
import inspect
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from augment import AugmentError
from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from datamodules.plain_text import printable
from recipes import accumulation
from recipes.checkpoints import Checkpoint, newest_checkpoint
from recipes.predictions import PredictionWriter
from recipes.trainer import RecipeTrainer

# A model's arguments of these names are filled from the DataModule's attributes.
LINKED = ("num_classes", "in_channels", "multi_label", "num_features", "num_outputs", "task")
DATA_COMMANDS = ("prepare", "inspect")
EVALUATIONS = ("validate", "test", "predict")
DEFAULT_EPOCHS = 10
_RUN_OPTIONS = (
    *("trainer", "model", "ckpt_path", "weights_only"),
    *("effective_batch_size", "lr_scaling", "lr_batch_size"),
)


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
        self._args = list(sys.argv[1:] if args is None else args)
        self._command = self._args[0] if self._args else None
        self._use_newest_checkpoint = use_newest_checkpoint
        self.checkpoint: Checkpoint | None = None
        files = {"default_config_files": [str(defaults)] if defaults else []}
        super().__init__(
            model_class,
            datamodule_class or L.LightningDataModule,
            subclass_mode_data=datamodule_class is None,
            trainer_class=RecipeTrainer,
            seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            parser_kwargs={name: dict(files) for name in self.subcommands()},
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            **options,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        known = LightningCLI.subcommands() | {n: {"model", "datamodule"} for n in DATA_COMMANDS}
        # Each command's parser takes a while to build, so only the one in use is.
        return {name: known[name] for name in self._args[:1] if name in known} or known

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._command not in DATA_COMMANDS:
            return super().add_core_arguments_to_parser(parser)
        parser.add_lightning_class_args(self._datamodule_class, "data", self.subclass_mode_data)
        for unused in _RUN_OPTIONS:  # So that the config of a run can be given.
            kind = dict | str | int | bool | None
            parser.add_argument(f"--{unused}", type=kind, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._command in DATA_COMMANDS:
            return
        parser.add_argument(
            "--effective_batch_size",
            type=int | None,
            help="Samples in an optimiser step, over all devices. It sets the accumulation.",
        )
        parser.add_argument(
            "--lr_scaling",
            type=accumulation.LrScaling,
            default="none",
            help="Scale the learning rate by effective_batch_size / lr_batch_size, or its root.",
        )
        parser.add_argument(
            "--lr_batch_size",
            type=int | None,
            help="The batch size that the learning rate is meant for. By default data.batch_size.",
        )
        if self._command == "predict":
            parser.add_argument("--out", default="predictions.csv", help="The CSV file to write.")
        takes = (
            LINKED if self.subclass_mode_model else inspect.signature(self._model_class).parameters
        )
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
        return getattr(data, name) if hasattr(type(data), name) or name in vars(data) else None

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        command, rest = self._args[:1], self._args[1:]
        self.config = parser.parse_args([*command, *self._checkpoint_arguments(rest), *rest])

    def _parse_ckpt_path(self) -> None:
        """Lightning lets a checkpoint override the command line. Here it is the other way round."""
        path = self.config[self.config.subcommand].get("ckpt_path")
        if self.checkpoint is None and path and Path(path).is_file():
            self.checkpoint = Checkpoint(path)

    def _checkpoint_arguments(self, given: list[str]) -> list[str]:
        scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in ("--ckpt_path", "--model", "--data", "--trainer.default_root_dir"):
            scout.add_argument(option)
        scout.add_argument("-c", "--config")
        found, others = scout.parse_known_args(given)
        path, command = found.ckpt_path, self._command
        if not path and self._use_newest_checkpoint and command in EVALUATIONS and not found.config:
            folder = Path(getattr(found, "trainer.default_root_dir") or ".")
            if path := newest_checkpoint(folder, self._datamodule_class.__name__):
                rank_zero_info(f"Using {path}")
        if not path or path in ("last", "best", "hpc") or "://" in str(path):
            return []
        self.checkpoint = saved = Checkpoint(path)
        arguments = [f"--ckpt_path={path}"]
        if self.subclass_mode_model and (model := found.model or saved.model_class):
            arguments.append(f"--model={model}")
        if not self.subclass_mode_model or model:
            arguments += saved.model_arguments(LINKED)
        data = found.data or saved.data_class if self.subclass_mode_data else None
        arguments += [f"--data={data}"] * bool(data and not found.config)
        same_data = (data or self._datamodule_class.__name__).endswith(saved.data_class or "?")
        named = {option.partition("=")[0].rpartition(".")[2] for option in others}
        moved = bool(named & set(BaseDataModule.location_arguments))
        if same_data and not found.config and not (moved and command == "predict"):
            arguments += saved.data_arguments(with_location=not moved)
        return arguments

    def instantiate_classes(self) -> None:
        if self._command in DATA_COMMANDS:
            self.config_init = self.parser.instantiate_classes(self.config)
            self.model, self.datamodule = None, self._get(self.config_init, "data")
            self.trainer = RecipeTrainer  # Its data commands are static.
            return
        super().instantiate_classes()
        if self.model.hparams:  # With this, a checkpoint can tell any command its model.
            kind = type(self.model)
            self.model.hparams["_class_path"] = f"{kind.__module__}.{kind.__name__}"

    def instantiate_trainer(self, **overrides: Any) -> L.Trainer:
        given = self._get(self.config, "trainer")
        if given["max_epochs"] is None and given["max_steps"] == -1:
            overrides["max_epochs"] = DEFAULT_EPOCHS
        on_cuda = given["accelerator"] in ("auto", "gpu", "cuda") and CUDAAccelerator.is_available()
        if given["precision"] is None and on_cuda and not given["plugins"]:
            bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            overrides["precision"] = "bf16-mixed" if bf16 else "16-mixed"
        if given["logger"] is None:  # Lightning's own choice without TensorBoard, less its warning.
            overrides["logger"] = bool(find_spec("tensorboard")) or CSVLogger(
                given["default_root_dir"] or "."
            )
        trainer = super().instantiate_trainer(**overrides)
        if self.subcommand == "predict":
            trainer.callbacks.append(PredictionWriter(self._get(self.config, "out")))  # type: ignore[attr-defined]
        if self.subcommand in EVALUATIONS and not self._get(self.config, "ckpt_path"):
            rank_zero_warn("No --ckpt_path was given, so the model has only its initial weights.")
        return trainer

    def before_fit(self) -> None:
        trainer, batch_size = self.trainer, getattr(self.datamodule, "batch_size", None)
        if batch_size is None:
            return
        if (wanted := self._get(self.config, "effective_batch_size")) is not None:
            needed = accumulation.accumulation_for(wanted, batch_size, trainer.world_size)
            if trainer.accumulate_grad_batches not in (1, needed):
                raise DataError("Give effective_batch_size or accumulate_grad_batches, not both.")
            trainer.accumulate_grad_batches = needed
        factors = batch_size, trainer.accumulate_grad_batches, trainer.world_size
        effective = factors[0] * factors[1] * factors[2]
        line = f"batch x accumulation x devices: {' x '.join(map(str, factors))} = {effective}"
        if (scaling := self._get(self.config, "lr_scaling")) != "none":
            if not isinstance(getattr(self.model, "lr", None), float):
                raise DataError("lr_scaling needs a model that keeps its learning rate in `lr`.")
            tuned = self._get(self.config, "lr_batch_size") or batch_size
            self.model.lr *= accumulation.lr_multiplier(scaling, effective, tuned)
            line += f", learning rate {self.model.lr:g}"
        if trainer.is_global_zero:
            print(line, flush=True)


def run(*arguments: Any, cli: type[RecipeCLI] = RecipeCLI, **options: Any) -> None:
    """Run the command line. Errors that the user can mend end it with a message alone."""
    for noise in (".*LeafSpec", "The dirpath has changed"):
        warnings.filterwarnings("ignore", noise)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are for Lightning.
    try:
        cli(*arguments, **options)
    except ValueError as error:
        cause: BaseException | None = error  # The parser wraps what constructors raise.
        while cause is not None and not isinstance(cause, DataError | AugmentError):
            cause = cause.__cause__
        if cause is None:
            raise
        sys.exit("error: " + printable(cause, keep="\n"))
    except KeyboardInterrupt:
        sys.exit(130)
