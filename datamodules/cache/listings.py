"""The one door through which a kind of data looks at its source."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Form(NamedTuple):
    """How the objects of a class are stored, if their attributes will not do.

    Attributes:
        pack: Gives the values to store for an object.
        unpack: Makes an object from those values.
    """

    of: type
    pack: Callable[[Any], Sequence[Any]]
    unpack: Callable[..., Any]


class Listings:
    """Looks at the source each time. A DataModule's cache has `StoredListings` in its place."""

    # Whether what is found is stored, and whether it is recalled because the source is missing.
    are_stored = are_recalled = False

    def get(self, step: str, options: Any, look: Callable[[], T], forms: Sequence[Form] = ()) -> T:
        """What `look` finds in the source or, without the source, what it found before.

        Args:
            step: Names this look among those that a kind of data takes.
            options: Every argument besides the paths that shapes the result.
            look: Reads the source. It must have no effect but its result.
            forms: For the objects in the result that are not plain.
        """
        return look()

    def explaining(self) -> AbstractContextManager[None]:
        """Adds to an error about a missing file what the cache holds, or lacks."""
        return nullcontext()

    def store(self) -> None:
        """Called once all that the listings refer to is in the cache."""
