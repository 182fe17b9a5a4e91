"""Says what an error from one of fsspec's file systems means, without showing credentials.

Each store's library has errors of its own, and few of them are an `OSError`.
"""

import errno
from enum import Enum, auto

from datamodules.common.access import Access

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_LASTING_ERRORS = (
    *(IsADirectoryError, NotADirectoryError, ImportError, NotImplementedError),
    *(LookupError, TypeError, ValueError, MemoryError),
)


class Failure(Enum):
    MISSING = auto()
    NO_BUCKET = auto()
    REFUSED = auto()
    FULL_DISK = auto()
    TRANSIENT = auto()  # Only this one is worth another try.
    OTHER = auto()


def failure_of(error: BaseException) -> Failure:
    error = _root_cause(error)
    status, number = getattr(error, "status", None), getattr(error, "errno", None)
    if "bucket does not exist" in str(error):
        return Failure.NO_BUCKET
    if isinstance(error, FileNotFoundError) or status == 404:
        return Failure.MISSING
    if number in _FULL_DISK:
        return Failure.FULL_DISK
    is_refused = isinstance(error, PermissionError) or status in (401, 403) or number == errno.EROFS
    if is_refused or "Credential" in type(error).__name__:
        return Failure.REFUSED
    if isinstance(status, int):
        return Failure.TRANSIENT if status >= 500 or status in (408, 429) else Failure.OTHER
    is_lasting = isinstance(error, _LASTING_ERRORS) or number == errno.EINVAL
    return Failure.OTHER if is_lasting or not isinstance(error, Exception) else Failure.TRANSIENT


def explain(error: BaseException, url: str, action: str, access: Access) -> str:
    """The message for the user. `action` says what was to happen to the URL, such as "read"."""
    failure, error = failure_of(error), _root_cause(error)
    status = getattr(error, "status", None)
    cause = f"HTTP {status}" if isinstance(status, int) else str(error) or type(error).__name__
    cause = access.hide(cause).rstrip(".")
    return {
        Failure.MISSING: f"{url} is missing.",
        Failure.NO_BUCKET: f"{url} cannot be {action}: its bucket does not exist.",
        Failure.REFUSED: f"Access to {url} was refused ({cause}). Check the credentials, which "
        "storage_options can give.",
        Failure.FULL_DISK: f"{url} cannot be {action}, since the disk of the cache is full.",
        Failure.TRANSIENT: f"{url} cannot be reached ({cause}). Check the address and the "
        "connection, and start again.",
        Failure.OTHER: f"{url} cannot be {action} ({cause}). Check it and storage_options.",
    }[failure]


def _root_cause(error: BaseException) -> BaseException:
    """For a web server, fsspec reports every failure to get an answer as a missing file."""
    cause = error.__cause__
    is_from_web = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return cause if cause and is_from_web and isinstance(error, FileNotFoundError) else error
