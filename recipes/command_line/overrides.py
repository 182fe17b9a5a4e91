"""A first look at what the user typed, for what must be known before the parser is built."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

# The first line of a config that `--print_config` or a run wrote.
DUMP_HEADER = b"# lightning.pytorch=="
# The second line of a config that a run wrote.
RECORD_HEADER = "What this run used. Give this file as --config to repeat the run."
_GROUPS = ("trainer", "model", "data")


class CommandLineOverrides:
    """The options on the command line and in its config files. The parser reports mistakes.

    Attributes:
        values: Each option's value by its name, such as "data.root". A class is under "data".
        on_command_line: The names of the options that are not from a file.
        chosen: Those, and the names in files that do not simply list every default.
        recorded: The names whose values are those in the config.yaml of an earlier run.
        config_files: The files that were read.
    """

    def __init__(self, args: Sequence[str]) -> None:
        self.command, self.options = (args[0] if args else None), list(args[1:])
        self.values: dict[str, Any] = {}
        self.on_command_line: set[str] = set()
        self.chosen: set[str] = set()
        self.recorded: set[str] = set()
        self.config_files: list[Path] = []
        scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        names = {option.partition("=")[0] for option in self.options if option.startswith("--")}
        for name in (names | {"-c"}) - {"--"}:
            scout.add_argument(name, nargs="?", action=_InOrder, dest="in_order")
        for name, text in scout.parse_known_args(self.options)[0].in_order or []:
            self._read_option(name.lstrip("-"), text)

    @property
    def root(self) -> Path:
        return Path(str(self.values.get("trainer.default_root_dir") or ".")).expanduser()

    @property
    def ckpt_path(self) -> str | None:
        path = self.values.get("ckpt_path")
        return None if path in (None, "", "null") else str(path)

    @property
    def has_model(self) -> bool:
        return bool(self.values.get("model"))

    def _read_option(self, name: str, text: str | None) -> None:
        is_config = name in ("c", "config")
        if text is not None and (is_config or name in _GROUPS):
            path, content = Path(text), text.encode(errors="replace")
            is_file = False
            with suppress(OSError, ValueError):
                if is_file := path.is_file():
                    content = path.read_bytes()
                    self.config_files.append(path.absolute())
            try:
                settings = yaml.safe_load(content)
            except yaml.YAMLError:
                settings = None
            found = _by_name("" if is_config else name, settings)
        else:
            found, is_file, content = _by_name(name, text), False, b""
        if RECORD_HEADER.encode() in content:
            self.recorded |= found.keys()
        else:
            self.recorded -= {key for key, value in found.items() if value != self.values.get(key)}
        self.values |= found
        if not is_file:
            self.on_command_line |= found.keys()
        if not content.startswith(DUMP_HEADER):
            self.chosen |= found.keys()


class _InOrder(argparse.Action):
    def __call__(self, _: Any, namespace: Any, value: Any, option: Any = None) -> None:
        namespace.in_order = [*(namespace.in_order or []), (option, value)]


def _by_name(name: str, value: Any) -> dict[str, Any]:
    """Flatten down to a group's arguments. Naming a part of an argument counts as naming it."""
    wrappers = ("", "init_args", "dict_kwargs", "class_path")
    parts = [part for part in name.removesuffix("+").split(".") if part not in wrappers]
    if isinstance(value, dict) and (not parts or (len(parts) == 1 and parts[0] in _GROUPS)):
        found: dict[str, Any] = {}
        for key, inner in value.items():
            found |= _by_name(f"{name}.{key}", inner)
        return found
    return {".".join(parts[:2]): value} if parts else {}
