"""What the user gave, as jsonargparse reads it, and short messages for what it rejects."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

import datamodules
import recipes
from datamodules.common.access import without_credentials
from datamodules.errors import DataError
from datamodules.preparing.credentials import OPTIONS, without_credentials_in
from recipes.command_line.usage import exit_with_usage_error, suggestion

Options = dict[str, Any]

# `--model` and `--data` know the classes of these by their short names.
PACKAGES = {"model": recipes, "data": datamodules}
# The first line of a config that `--print_config` or a run wrote, and the second line of a run's.
DUMP_HEADER = b"# lightning.pytorch=="
RECORD_HEADER = "What this run used. Give this file as --config to repeat the run."

# These take a list, so somebody who repeats one may expect both values to be read.
_LISTS_OF_FILES = ("data.data", "data.root", "data.val", "data.test", "data.predict")
# The parser's account of the types that it tried, which says nothing about the mistake.
_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes: |Errors:|Given value|Problem with given class_path"
    r"|Expected a <class 'NoneType'>|Expected a path but"
)
_UNKNOWN_OPTION = re.compile(r"(?:unrecognized arguments: --|Option '|accept option ')([\w.-]+)")
# The class of a group is left out or misspelt, or comes after one of its options.
_NO_CLASS = (
    r'^the following arguments are required: {group}\b|^Parser key "{group}":[^"]*?'
    r"(?:import path string: (?P<name>.*)|class_path 'lightning\.)"
)
_LEAST_LIKENESS = 0.6
_LONGEST_MESSAGE = 400


class Parser(LightningArgumentParser):
    """Whatever it prints or saves has no credentials."""

    def dump(self, namespace: Namespace, *arguments: Any, **options: Any) -> str:
        bare = namespace.clone()
        for key, value in namespace.items():
            bare[key] = without_credentials_in(key.rpartition(".")[2], value)
        return super().dump(bare, *arguments, **options)


class Given:
    """The user's options, from the command line and from configs, without any defaults.

    Args:
        parser: That of the command.
        arguments: What follows the command.

    Attributes:
        values: By names such as "data.root". The import path of a class is under "data".
        typed: The names of those that stand on the command line itself.
        chosen: The names of those that somebody chose. A config that `--print_config` or a run
            wrote lists every option, so it chooses none.
        config_files: The local files that were read.
        repeats_run: One of them is the config.yaml of a run.
    """

    def __init__(self, parser: LightningArgumentParser, arguments: Sequence[str]) -> None:
        def parse(words: Sequence[str]) -> Options:
            # Required options may still come from a recipe or a checkpoint.
            parsed = parser.parse_args(words, defaults=False, _skip_validation=True)
            return {_option_name(key): value for key, value in parsed.items()}

        self.values = parse([word for word in arguments if not word.startswith("--print_config")])
        self.typed = set(typed_options(arguments))
        configs = _local_paths(self.values.get("config", []))
        parts = [self.values.get(f"{group}.__path__") for group in ("trainer", *PACKAGES)]
        self.config_files = configs + _local_paths(parts)
        if not all(path.is_file() for path in self.config_files):
            raise DataError("A config is read more than once, so it must be a file and not a pipe.")
        contents = {path: path.read_bytes() for path in configs}
        generated = [path for path in contents if contents[path].startswith(DUMP_HEADER)]
        self.repeats_run = any(RECORD_HEADER.encode() in contents[path] for path in generated)
        listed = parse([f"--config={path}" for path in generated])
        unchanged = {name for name in listed if listed[name] == self.values.get(name)}
        self.chosen = self.typed | (self.values.keys() - unchanged)


def _local_paths(configs: Sequence[Any]) -> list[Path]:
    """A config may also be text on the command line, or lie at a URL."""
    return [Path(file.absolute) for file in configs if file and "://" not in file.absolute]


def _option_name(key: str) -> str:
    """The same whether a class is fixed or chosen. A part of an argument counts as all of it."""
    parts = [part for part in key.split(".") if part not in ("init_args", "class_path")]
    return ".".join(parts[:2])


def typed_options(arguments: Sequence[str]) -> dict[str, str]:
    """The text that follows each option on the command line itself."""
    typed: dict[str, str] = {}
    for word, following in pairwise([*arguments, ""]):
        if word.startswith("--"):
            key, has_value, text = word.removeprefix("--").partition("=")
            name, text = _option_name(key), text if has_value else following
            if key.replace(".init_args", "") in _LISTS_OF_FILES and typed.get(name, text) != text:
                raise DataError(f'--{name} is given twice. For several, write --{name} "[a, b]".')
            typed[name] = text
    return typed


def class_named(group: str, name: str | None) -> type | None:
    """The class that the user has named with `--model` or `--data`, if there is one."""
    if name in PACKAGES[group].__all__:
        return getattr(PACKAGES[group], str(name))
    with suppress(ImportError, AttributeError, ValueError):
        if isinstance(found := pkgutil.resolve_name(str(name)), type):
            return found
    return None


@contextmanager
def short_errors(parser: LightningArgumentParser, typed: Mapping[str, str]) -> Iterator[None]:
    """Ends the command with the parser's complaint in one line, and one line of help."""
    try:
        yield
    except ArgumentError as error:
        message = without_credentials(str(error))
        problem, advice = _diagnose(message, [*parser.get_defaults().keys()], typed)
        exit_with_usage_error(problem[:_LONGEST_MESSAGE], advice)


def _diagnose(message: str, known: list[str], typed: Mapping[str, str]) -> tuple[str, str]:
    """`known` lacks the options of a class that `--model` or `--data` chooses."""
    keys = re.findall(r"""(?:Parser key|Group) ["'](.+?)["']""", message)
    option, help_for = ".".join(list(dict.fromkeys(keys))[:2]), {}
    for group in [name for name in PACKAGES if name in known]:  # A recipe has chosen its own.
        ours = [own for own in PACKAGES[group].__all__ if group == "model" or "DataModule" in own]
        if wrong := re.search(_NO_CLASS.format(group=group), message):
            name = wrong["name"] or ""
            fault = f"names no known class: {name}" if name else "is required"
            advice = f"{suggestion(name, ours)} Give your own class by its import path."
            return f"--{group} {fault}.", advice
        # The message may quote a checkpoint's values, so it can name no class but one of ours.
        name = typed.get(group) or next((own for own in ours if f".{own}'" in message), "")
        if chosen := class_named(group, name):
            known += [f"{group}.{argument}" for argument in inspect.signature(chosen).parameters]
            help_for[group] = f"--{group}.help {name}"

    problem, guess = _in_one_line(message, option), ""
    if unknown := _UNKNOWN_OPTION.search(message):
        option = f"{option}.{unknown[1]}".removeprefix(".")
        problem = f"There is no option --{option}."
        if nearest := _nearest_option(option, known):
            option, guess = nearest, f"Did you mean --{nearest}? "
    elif OPTIONS in problem:  # Its value is secret.
        problem = f"--data.{OPTIONS} must be a dict, as in '{{\"anon\": true}}'."
    return problem, f"{guess}{help_for.get(option.partition('.')[0], '--help')} lists the options."


def _nearest_option(option: str, known: Sequence[str]) -> str | None:
    """Only the last part is compared, so `--epochs` finds `--trainer.max_epochs`."""
    group, _, last = option.rpartition(".")

    def likeness(other: str) -> tuple[float, bool]:
        other_group, _, other_last = other.rpartition(".")
        return difflib.SequenceMatcher(None, last, other_last).ratio(), other_group == group

    best = max(known, key=likeness)
    return best if likeness(best)[0] >= _LEAST_LIKENESS else None


def _in_one_line(message: str, option: str) -> str:
    """The parser's message without the tree of types that it tried."""
    lines = (re.sub(r'Parser key ".+?":', "", line).strip(" -") for line in message.splitlines())
    causes = [line for line in lines if line and not _PARSER_NOISE.match(line)]
    text = "; ".join(dict.fromkeys(causes)) or " ".join(message.split())
    text = re.sub(r"<class '(.+?)'>|typing\.Literal\[(.+?)\]", lambda m: m[1] or m[2], text)
    text = text.replace("; Expected a ", " or ").replace("Expected a ", "Expected ")
    if option and (missing := re.search(r"arguments are required: ([\w.]+)", text)):
        return f"--{option}.{missing[1]} is required."
    return f"--{option}: {text}" if option else text
