"""A first look at what the user typed, for what must be known before the parser is built."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml


class CommandLineOverrides:
    """Mistakes are left for the real parser to report.

    Attributes:
        names: The last part of every option on the command line, such as "root".
    """

    def __init__(self, args: Sequence[str]) -> None:
        self.command, self.options = (args[0] if args else None), list(args[1:])
        scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in ("--ckpt_path", "--model", "--data"):
            scout.add_argument(option, nargs="?")
        scout.add_argument("--trainer.default_root_dir", dest="root", nargs="?")
        scout.add_argument("-c", "--config", action="append", default=[], nargs="?")
        found, others = scout.parse_known_args(self.options)
        config: dict[str, Any] = {}
        for path in found.config:
            with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
                config |= yaml.safe_load(Path(path).read_bytes())
        self.names = {o.partition("=")[0].rpartition(".")[2] for o in others if o.startswith("--")}
        self.model, self.data = found.model, found.data
        trainer: Any = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
        self.root = Path(str(found.root or trainer.get("default_root_dir") or "."))
        self.ckpt_path = found.ckpt_path or config.get("ckpt_path")
        self.has_model = bool(found.model or config.get("model"))
        data: Any = config["data"] if isinstance(config.get("data"), dict) else {}
        self.data = self.data or data.get("class_path")
        self.config_data_names = set(data.get("init_args", data))
