"""The argument checks of `augment`, raising `DataError`."""

import re

from augment.checks import Checks
from datamodules.errors import DataError

_checks = Checks(DataError)
whole_number = _checks.whole_number
optional_whole_number = _checks.optional_whole_number
number = _checks.number
one_of = _checks.one_of
switch = _checks.switch
path = _checks.path
interval = _checks.interval
probability = _checks.probability

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def optional_size(name: str, value: object) -> int | None:
    """Bytes, from their number or from text such as "50GB" or "1.5 TiB"."""
    if value is None:
        return None
    size = 0.0
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (found := _SIZE.fullmatch(value)):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        size = float(found[1]) * (1024 if found[3] else 1000) ** power
    if not 1 <= size < float("inf"):
        raise DataError(f"{name} must be a number of bytes, or text such as '50GB', not {value!r}.")
    return int(size)


def names(argument: str, given: object) -> list[str]:
    """An argument that names a column or lists several, as a list. None gives an empty one."""
    listed: list = list(given) if isinstance(given, list | tuple) and given else [given]
    if given is not None and not all(isinstance(name, str) for name in listed):
        raise DataError(f"{argument} must be a name or a list of names, not {given!r:.80}.")
    return [] if given is None else listed
