"""The `datamodules` command. It imports torch only for the commands that need it."""

import importlib
import re
import sys
from collections.abc import Sequence

import datamodules
import recipes
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from recipes.command_line.usage import check_command

USAGE = """\
usage: datamodules COMMAND [options]

  demo      Draw a messy image folder, clean it and train on it
  fit       Train a model
  validate  Score a checkpoint on the validation data
  test      Score a checkpoint on the test data
  predict   Write a checkpoint's predictions
  submit    Average files of predictions, and fill in a sample submission
  export    Write an image classifier in a form that timm alone loads
  prepare   Scan, clean and cache the data
  inspect   Show what the data holds and what is wrong with it
  tune      Find the best loader settings, and write them as a config
  cache     List or clear the caches

  datamodules fit --model ImageClassifier --data ImageFolderDataModule --data.root photos/
  datamodules fit --help
  datamodules fit --data.help ImageFolderDataModule
"""
_COMMANDS = re.findall(r"^  (\w+)  ", USAGE, re.MULTILINE)
_OWN_MODULES = ("demo", "cache", "submit", "export")


def main(argv: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help"):
        print(USAGE, end="")
        return
    check_command(args[0], _COMMANDS)
    try:
        _run(args)
    except DataError as error:
        sys.exit("error: " + printable(error, keep="\n"))
    except KeyboardInterrupt:  # Also in the seconds that the imports take.
        sys.exit(130)


def _run(args: list[str]) -> None:
    if args[0] in _OWN_MODULES:
        importlib.import_module(f"recipes.command_line.{args[0]}").main(args[1:])
    else:
        from recipes.command_line.cli import run

        # The parser finds a class by its short name only once it is imported.
        for package in (datamodules, recipes):
            for name in package.__all__:
                getattr(package, name)
        run(args=args)


if __name__ == "__main__":
    main()
