"""Short errors for a wrong command or option. They need no torch, so they come at once."""

import difflib
import sys
from collections.abc import Collection
from typing import NoReturn

from datamodules.common.plain_text import printable


def check_command(word: str, commands: Collection[str]) -> None:
    if word in ("-h", "--help"):
        print(f"Give one of {', '.join(commands)}. With --help, each lists its options.")
        sys.exit()
    if word not in commands:
        exit_with_usage_error(f"There is no command {word!r}.", suggestion(word, commands))


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Give one of {', '.join(choices)}."


def exit_with_usage_error(problem: str, advice: str) -> NoReturn:
    print(printable(f"error: {problem}\n{advice}", keep="\n"), file=sys.stderr)
    sys.exit(2)
