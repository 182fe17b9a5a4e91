"""Ends the command with a short message when the user can fix what went wrong."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from augment import AugmentError
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.credentials import OPTIONS, without_credentials_in
from recipes.command_line.options import PACKAGES, START_ANEW, class_named

_PATH_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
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
        sys.exit(printable(f"error: The checkpoint does not fit. {first:.300} Or {START_ANEW}."))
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
    for group in (name for name in PACKAGES if name in options):  # A recipe has chosen its own.
        name = str(given.get(group) or "")
        complaint = re.escape(name) or rf'required: (\w+\.)?{group}$|"{group}"'
        if chosen := class_named(group, name):
            known += [f"{group}.{argument}" for argument in inspect.signature(chosen).parameters]
            help_for[group] = f"--{group}.help {name}"
        elif "." not in name and re.search(complaint, message):
            names = [n for n in PACKAGES[group].__all__ if group == "model" or "DataModule" in n]
            close = difflib.get_close_matches(name, names, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Give one of {', '.join(names)}."
            fault = f"names no known class: {name}" if name else "is required"
            return f"--{group} {fault}.", f"{advice} Give your own class by its import path."
        else:  # Its options are unknown.
            known += [option for option in given if option.startswith(f"{group}.")]

    option = ".".join(re.findall(r'Parser key "(.+?)"', message)[:2])
    problem, guess = _in_one_line(message, option), ""
    for name in given:
        is_meant = re.search(rf"\b{re.escape(name.rpartition('.')[2])}\b", message)
        if is_meant and not any(f"{other}.".startswith(f"{name}.") for other in known):
            # The argument's own name counts, so `--epochs` finds `--trainer.max_epochs`.
            group, _, last = name.rpartition(".")
            pairs = sorted((other.rpartition(".") for other in known), key=lambda p: p[0] != group)
            best = max(pairs, key=lambda parts: _likeness(last, parts[2]))
            problem, option = f"There is no option --{name}.", name
            if _likeness(last, best[2]) >= _LEAST_LIKENESS:
                option = "".join(best)
                guess = f"Did you mean --{option}? "
            break
    return problem, f"{guess}{help_for.get(option.partition('.')[0], '--help')} lists the options."


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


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
