"""Keeps how a run was set up: in its folder as config.yaml, and in each of its checkpoints."""

import itertools
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.cli import SaveConfigCallback

from datamodules.preparing.credentials import without_credentials_in
from recipes.command_line.overrides import DUMP_HEADER

CHECKPOINT_KEY = "datamodules_run"


class RunRecord(SaveConfigCallback):
    """`config_files` are those that the user gave."""

    def __init__(self, parser: Any, config: Any, config_files: list[Path]) -> None:
        saved = config.clone()
        for key, value in config.items():
            saved[key] = without_credentials_in(key.rpartition(".")[2], value)
        super().__init__(parser, saved, overwrite=True)
        self._config_files = config_files
        self._record: dict[str, Any] = {}

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Without a logger, the run's folder is the working one, which holds the user's files.
        folder = Path(trainer.log_dir or ".")
        numbered = (f"config-{number}.yaml" for number in itertools.count(1))
        names = itertools.chain(["config.yaml"], numbered)
        self.config_filename = next(name for name in names if self._may_write(folder / name))
        super().setup(trainer, pl_module, stage)
        files = [*self._config_files, folder / self.config_filename]
        self._record = {
            "config": yaml.safe_load(self.parser.dump(self.config, skip_none=False)),
            "config_files": [str(path.resolve()) for path in files],
            "folder": str(Path.cwd()),
        }

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[CHECKPOINT_KEY] = self._record

    def _may_write(self, path: Path) -> bool:
        if not path.exists():
            return True
        if not path.is_file() or any(path.samefile(given) for given in self._config_files):
            return False
        return path.read_bytes().startswith(DUMP_HEADER)
