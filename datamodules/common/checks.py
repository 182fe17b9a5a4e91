"""The argument checks of `augment`, raising `DataError`."""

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
