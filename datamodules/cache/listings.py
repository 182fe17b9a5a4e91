"""Caches what a kind of data found in its source, so that the cache can be used without it."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Listed:
    """What was found in a source.

    Attributes:
        details: A JSON value. It may refer to cache entries by their addresses.
        tables: Whatever has a row for each file or sample.
    """

    details: Any = None
    tables: Mapping[str, "pa.Table"] = field(default_factory=dict)


class Listings:
    """Looks at the source each time. A DataModule's cache has `StoredListings` in its place."""

    are_recalled = False  # Whether the cache stands in for a source that is missing.
    # Whether files that are read in place must be copied into the cache, since it will be used on
    # machines that lack them.
    needs_copies = False

    def listed(self, step: str, options: Any, look: Callable[[], Listed]) -> Listed:
        """What `look` finds in the source or, without the source, what it found before.

        Either way the details have been through JSON, so tuples are lists and keys are strings.

        Args:
            step: Names this listing among those of one kind of data.
            options: Every argument besides the paths that shapes the result.
            look: Reads the source. It must have no effect but its result.
        """
        found = look()
        return Listed(json.loads(json.dumps(found.details)), found.tables)

    def explaining(self) -> AbstractContextManager[None]:
        """Adds to an error about a missing file what the cache holds, or lacks."""
        return nullcontext()

    def store(self) -> None:
        """Called once all that the listings refer to is in the cache."""
