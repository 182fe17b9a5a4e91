"""Keeps how a run was set up: in its folder as config.yaml, and in each of its checkpoints."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.cli import SaveConfigCallback

from datamodules.base import BaseDataModule
from datamodules.preparing.credentials import without_credentials_in
from datamodules.preparing.run_settings import plain_arguments
from recipes.command_line.checkpoints import RUN_KEY
from recipes.command_line.overrides import DUMP_HEADER, RECORD_HEADER
from recipes.command_line.pretrained_inputs import FOLLOWS_MODEL


class RunRecord(SaveConfigCallback):
    """config.yaml holds what the run used, so that it can be repeated.

    A checkpoint holds the options as they were given, so that a run that is resumed on another
    machine chooses its precision and its accumulation again.

    Args:
        config_files: Those that the user gave.
    """

    def __init__(self, parser: Any, config: Any, config_files: list[Path]) -> None:
        self._given = config.clone()
        for key, value in config.items():
            self._given[key] = without_credentials_in(key.rpartition(".")[2], value)
        super().__init__(parser, self._given.clone(), overwrite=True, multifile=False)
        self._config_files, self._header = config_files, parser.dump_header
        self._record: dict[str, Any] = {}
        # These are taken from `config` itself, since in the copies a credential is None too.
        self._open_options = {
            group: [name for name, value in _arguments(config, group).items() if value is None]
            for group in ("model", "data")
        }

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Without a logger, the run's folder is the working one, which holds the user's files.
        folder = Path(trainer.log_dir or ".")
        numbered = (f"config-{number}.yaml" for number in itertools.count(1))
        names = itertools.chain(["config.yaml"], numbered)
        self.config_filename = next(name for name in names if self._may_write(folder / name))
        data = trainer.datamodule  # type: ignore[attr-defined]
        self._fill_in_trainer(trainer)
        if isinstance(data, BaseDataModule):
            self._fill_in_data(data)
        derived = self._derived_values(trainer, data) if stage == "fit" else ()
        comments = [f"  {name}: {json.dumps(value)}" for name, value in derived]
        if comments:
            comments.insert(0, "These followed from the options, the data and the machine:")
        self.parser.dump_header = [*self._header, RECORD_HEADER, *comments]
        super().setup(trainer, pl_module, stage)
        files = [*self._config_files, folder / self.config_filename]
        self._record = {
            "config": yaml.safe_load(self.parser.dump(self._given, skip_none=False)),
            "config_files": [str(path.resolve()) for path in files],
            "folder": str(Path.cwd()),
        }

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[RUN_KEY] = self._record

    def _fill_in_trainer(self, trainer: L.Trainer) -> None:
        options = self.config.trainer
        options.accumulate_grad_batches = trainer.accumulate_grad_batches
        if options.max_steps == -1:
            options.max_epochs = trainer.max_epochs
        if not options.plugins:  # The Trainer refuses a precision beside a plugin for it.
            options.precision = trainer.precision

    def _fill_in_data(self, data: BaseDataModule) -> None:
        options, used = _arguments(self.config, "data"), plain_arguments(data.given_arguments)
        for name in FOLLOWS_MODEL.keys() & used.keys() & set(options.keys()):
            options[name] = used[name]
        # Otherwise it stays open, so that another --seed_everything still reaches the data.
        if "seed" in options and data.seed != self.config.seed_everything:
            options["seed"] = data.seed

    def _derived_values(self, trainer: L.Trainer, data: Any) -> Iterator[tuple[str, Any]]:
        """What open options became. They stay open, so that the config suits other data too."""
        yield "devices", trainer.world_size
        model = vars(trainer.lightning_module)
        found = {f"model.{name}": model.get(name) for name in self._open_options["model"]}
        if isinstance(data, BaseDataModule):
            found |= {f"data.{n}": getattr(data, n, None) for n in self._open_options["data"]}
            if "image_size" in data.model_metadata:
                found |= {name: data.statistics.get(name) for name in ("mean", "std")}
        yield from (item for item in plain_arguments(found).items() if item[1] not in (None, []))

    def _may_write(self, path: Path) -> bool:
        if not path.exists():
            return True
        if not path.is_file() or any(path.samefile(given) for given in self._config_files):
            return False
        return path.read_bytes().startswith(DUMP_HEADER)


def _arguments(config: Any, group: str) -> Any:
    """The part of the config with a class's arguments, whether the class is fixed or chosen."""
    return config[group].get("init_args", config[group])
