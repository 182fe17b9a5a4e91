"""Ends the command with a short message when the user can fix what went wrong."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning.pytorch.utilities.exceptions import MisconfigurationException

import datamodules
import recipes
from augment import AugmentError
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.credentials import OPTIONS, without_credentials_in
from recipes.command_line.options import class_named

_PATH_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
# The packages whose classes `--model` and `--data` know by their short names, and those names' end.
_CLASSES = {"model": (recipes, ""), "data": (datamodules, "DataModule")}
# The parser's account of the types that it tried, which says nothing about the mistake.
_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes: |Errors:|Given value|Problem with given class_path"
    r"|Expected a <class 'NoneType'>|Expected a path but"
)
_LEAST_LIKENESS = 0.6
_LONGEST_MESSAGE = 400


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Errors that the user can fix end the program with their message alone."""
    try:
        yield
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
        advice = "To start from the weights that do fit, use fit --init_from."
        sys.exit(printable(f"error: The checkpoint does not fit this model. {first:.300} {advice}"))
    except KeyboardInterrupt:
        sys.exit(130)


def exit_for_bad_option(message: str, options: list[str], given: Mapping[str, Any]) -> NoReturn:
    """Print the parser's complaint in one line, and one line of help.

    Args:
        message: What the parser said.
        options: The names of its options. It lacks those of a class that the user chose.
        given: The user's options by name, with the classes under "model" and "data".
    """
    problem, advice = _diagnose(message, options, given)
    if OPTIONS in problem and "no option" not in problem:
        problem = f"--data.{OPTIONS} must be a dict, as in '{{\"anon\": true}}'."
    problem = re.sub(r"\w+://[^\s'\"]+", lambda url: without_credentials_in("", url[0]), problem)
    print(printable(f"error: {problem:.{_LONGEST_MESSAGE}}\n{advice}", "\n"), file=sys.stderr)
    sys.exit(2)


def _diagnose(message: str, options: list[str], given: Mapping[str, Any]) -> tuple[str, str]:
    known, help_for = list(options), {}
    for group, (package, ending) in _CLASSES.items():
        if group not in options:  # The recipe has chosen the class.
            continue
        name = given.get(group)
        names = [n for n in package.__all__ if n.endswith(ending) and n != "BaseDataModule"]
        if chosen := class_named(group, str(name)):
            known += [f"{group}.{argument}" for argument in inspect.signature(chosen).parameters]
            help_for[group] = f"--{group}.help {name}"
        elif isinstance(name, str) and name.isidentifier() and name in message:
            return f"--{group} names no known class: {name}.", _advice_on_classes(name, names)
        elif name is None and re.search(rf"required: (\w+\.)?{group}$|\"{group}\"", message):
            return f"--{group} is required.", _advice_on_classes("", names)

    def listing(option: str) -> str:
        return f"{help_for.get(option.partition('.')[0], '--help')} lists the options."

    for name in given:
        group, _, last = name.rpartition(".")
        is_unlisted = group in options and group not in help_for  # Its class is unknown.
        is_meant = re.search(rf"(?<![\w]){re.escape(last)}\b", message)
        if is_meant and not is_unlisted and not any(f"{k}.".startswith(f"{name}.") for k in known):
            nearest = _nearest_option(name, known)
            guess = f"Did you mean --{nearest}? " if nearest else ""
            return f"There is no option --{name}.", guess + listing(nearest or name)
    option = ".".join(re.findall(r'Parser key "(.+?)"', message)[:2])
    return _in_one_line(message, option), listing(option)


def _advice_on_classes(name: str, names: list[str]) -> str:
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]}? Give a class of your own by its import path."
    return f"Give one of {', '.join(names)}, or the import path of your own class."


def _nearest_option(name: str, known: list[str]) -> str | None:
    """The argument's own name counts most, so `--epochs` finds `--trainer.max_epochs`."""
    group, _, last = name.rpartition(".")

    def likeness(option: str) -> tuple[float, bool]:
        its_group, _, its_last = option.rpartition(".")
        return difflib.SequenceMatcher(None, last, its_last).ratio(), its_group == group

    nearest = max(known, key=likeness)
    return nearest if likeness(nearest)[0] >= _LEAST_LIKENESS else None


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
