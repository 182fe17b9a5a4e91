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
from typing import Any, cast

import lightning as L
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from augment import AugmentError
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.images.finish import check_normalize
from datamodules.tuning.monitor import DataWaitMonitor
from datamodules.tuning.search import claim_config, tune
from recipes.command_line import accumulation
from recipes.command_line.checkpoints import Checkpoint, newest_checkpoint
from recipes.command_line.overrides import CommandLineOverrides
from recipes.command_line.predictions import PredictionWriter
from recipes.command_line.trainer import RecipeTrainer

# A model's arguments of these names are filled from the DataModule's attributes.
LINKED = ("num_classes", "in_channels", "multi_label", "num_features", "num_outputs", "task")
DATA_COMMANDS = ("prepare", "inspect", "tune")
EVALUATIONS = ("validate", "test", "predict")
DEFAULT_EPOCHS = 10
_PATH_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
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
        self.typed = CommandLineOverrides(sys.argv[1:] if args is None else args)
        untuned_model = self.typed.command == "tune" and not (model_class or self.typed.has_model)
        self._data_only = self.typed.command in ("prepare", "inspect") or untuned_model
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
        return {name: known[name] for name in [self.typed.command] if name in known} or known

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if not self._data_only:
            return super().add_core_arguments_to_parser(parser)
        parser.add_lightning_class_args(self._datamodule_class, "data", self.subclass_mode_data)
        for unused in _RUN_OPTIONS:  # So that the config of a run can be given.
            kind = dict | str | int | bool | None
            parser.add_argument(f"--{unused}", type=kind, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._data_only:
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
        if self.typed.command == "predict":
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
        typed, options = self.typed, self.typed.options
        if path := self._checkpoint_path():
            self.checkpoint = saved = Checkpoint(path)
            model = saved.model_options(typed, not self.subclass_mode_model, LINKED)
            data = saved.data_options(
                typed, None if self.subclass_mode_data else self._datamodule_class
            )
            options = [*model, *data, *options, f"--ckpt_path={path}"]
        self.config = parser.parse_args([typed.command, *options] if typed.command else [])

    def _parse_ckpt_path(self) -> None:
        """Lightning lets a checkpoint override the command line. Here it is the other way round."""

    def _checkpoint_path(self) -> str | Path | None:
        path = self.typed.ckpt_path
        if not path and self._use_newest_checkpoint and self.typed.command in EVALUATIONS:
            path = newest_checkpoint(self.typed.root, self._datamodule_class.__name__)
            rank_zero_info(
                f"The newest checkpoint is {path}" if path else "There is no checkpoint."
            )
        for_lightning = path in ("last", "best", "hpc") or "://" in str(path)
        return None if for_lightning or self.typed.command in DATA_COMMANDS else path

    def instantiate_classes(self) -> None:
        if self._data_only:
            self.config_init = self.parser.instantiate_classes(self.config)
            self.model, self.datamodule = None, self._get(self.config_init, "data")
            self.trainer = cast(L.Trainer, RecipeTrainer)  # Its data commands are static.
            return
        super().instantiate_classes()
        if self.model.hparams:  # With this, a checkpoint can tell any command its model.
            kind = type(self.model)
            self.model.hparams["_class_path"] = f"{kind.__module__}.{kind.__name__}"
        by_default = getattr(self.datamodule, "normalize", None) == "dataset"
        scale = getattr(self.model, "pretrained_scale", None)
        if scale and by_default and not self.checkpoint and "normalize" not in self.typed.names:
            self.datamodule.normalize = check_normalize(scale)
            rank_zero_info(f"Normalising as the pretrained model expects: mean and std {scale}")

    def instantiate_trainer(self, **overrides: Any) -> L.Trainer:
        given = self._get(self.config, "trainer")
        if given["max_epochs"] is None and given["max_steps"] == -1:
            overrides["max_epochs"] = DEFAULT_EPOCHS
        if given["precision"] is None and not given["plugins"]:
            overrides["precision"] = self._mixed_precision(given["accelerator"])
        if given["logger"] is None:  # Lightning's own choice without TensorBoard, less its warning.
            overrides["logger"] = bool(find_spec("tensorboard")) or CSVLogger(
                given["default_root_dir"] or "."
            )
        try:
            trainer = super().instantiate_trainer(**overrides)
        except ValueError as error:
            raise DataError(f"A --trainer option is wrong. {error}") from error
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self.subcommand == "predict":
            callbacks.append(PredictionWriter(self._get(self.config, "out")))
        if not any(isinstance(callback, DataWaitMonitor) for callback in callbacks):
            callbacks.append(DataWaitMonitor())
        if self.subcommand in EVALUATIONS and not self._get(self.config, "ckpt_path"):
            rank_zero_warn("No --ckpt_path was given, so the model has only its initial weights.")
        return trainer

    def _mixed_precision(self, accelerator: Any) -> str | None:
        if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
            return None
        return (
            "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        )

    def tune(self, model: Any, datamodule: Any, out: str, seconds: float) -> None:
        options, per_device, path = {}, None, claim_config(out)
        if model is not None:
            options = {"accelerator": self.trainer.accelerator, "precision": self.trainer.precision}
            if effective := self._get(self.config, "effective_batch_size"):
                per_device = max(effective // self.trainer.world_size, 1)
        print(tuning := tune(datamodule, model, seconds, options, per_device))
        tuning.write(path, self._get(self.config, "data").get("class_path"))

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
            given = self._get(self.config, "lr_batch_size")
            tuned = checks.optional_whole_number("lr_batch_size", given) or batch_size
            self.model.lr *= accumulation.lr_multiplier(scaling, effective, tuned)
            line += f", learning rate {self.model.lr:g}"
        if trainer.is_global_zero:
            print(line, flush=True)


def run(*arguments: Any, cli: type[RecipeCLI] = RecipeCLI, **options: Any) -> None:
    """Run the command line. Errors that the user can mend end it with a message alone."""
    for noise in (".*LeafSpec", "The dirpath has changed", r"(?s).*does not round-trip"):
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
    except (MisconfigurationException, *_PATH_ERRORS) as error:
        sys.exit("error: " + printable(error, keep="\n"))
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        first = " ".join(str(error).split("\n\t")[1:2])
        sys.exit(printable(f"error: The checkpoint does not fit this model. {first:.300}"))
    except KeyboardInterrupt:
        sys.exit(130)
