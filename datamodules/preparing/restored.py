"""What a checkpoint holds of a DataModule."""

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.preparing.split_record import NEW_RUN, SplitRecord

STATE_VERSION = 2
TRAINING_DATA = "the training data"

_LONGEST_LITERAL = 100_000


@dataclass(frozen=True)
class Restored:
    """A DataModule's state. With no checkpoint loaded, it is empty.

    Attributes:
        seed: The seed of the run.
        settings: Everything that shaped the training batches. An argument that is no plain value,
            such as a transform, is there as text that describes it.
        metadata: What the model was built for, such as the classes and the image size.
        statistics: What was measured on the training split.
        split: The samples that were held out. Version 1 and streams have no such record.
        version: That of the state that was loaded.
    """

    seed: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    statistics: Mapping[str, Any] = field(default_factory=dict)
    split: SplitRecord | None = None
    version: int = STATE_VERSION

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        try:
            version, settings = state["version"], dict(state["settings"])
            if version > STATE_VERSION:
                raise DataError(
                    "This checkpoint is from a newer release of datamodules. Upgrade it."
                )
            if version == 1:
                settings = {name: _from_repr(text) for name, text in settings.items()}
            split = SplitRecord.from_state(state["split"]) if state.get("split") else None
            return cls(state["seed"], settings, state["facts"], state["statistics"], split, version)
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"The checkpoint's DataModule state is damaged. {NEW_RUN}") from error

    def state(self) -> dict[str, Any]:
        """The plain values that go into a checkpoint."""
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "settings": dict(self.settings),
            "statistics": dict(self.statistics),
            "facts": dict(self.metadata),
            "split": self.split and self.split.state(),
        }

    def changed_by(self, chosen: Mapping[str, Any]) -> list[str]:
        """The names of the metadata to which `chosen` gives another value."""
        return [name for name, value in chosen.items() if self.metadata.get(name, value) != value]

    def without(self, names: Collection[str]) -> Self:
        """The state without the metadata and statistics of these names."""
        return replace(
            self,
            metadata={k: value for k, value in self.metadata.items() if k not in names},
            statistics={k: value for k, value in self.statistics.items() if k not in names},
        )

    def refuse_other_classes(self, classes: Sequence[Any]) -> None:
        """A checkpoint's class numbers mean its own classes, in its own order."""
        trained = list(self.metadata.get("classes") or ())
        are_numbers = trained == list(range(len(classes)))
        if are_numbers and not set(map(str, trained)) & set(map(str, classes)):
            return  # Classes that had only numbers may be given names.
        if trained and list(classes) != trained:
            raise DataError(
                f"The classes are {some(map(str, classes), 10)}, but the checkpoint's are "
                f"{some(map(str, trained), 10)}, in that order. {NEW_RUN}"
            )

    def refuse_new_classes(self, found: Collection[Any]) -> None:
        """The data may lack some of the checkpoint's classes, but may have no others."""
        trained = set(self.metadata.get("classes") or ())
        if trained and (new := [str(name) for name in found if name not in trained]):
            raise DataError(
                f"The data has the class {some(new)}, which the checkpoint was not trained on. "
                f"{NEW_RUN} If its run left that class out, pass the same arguments again."
            )


def _from_repr(text: str) -> Any:
    """Version 1 stored the `repr` of each plain value."""
    try:
        return ast.literal_eval(text) if len(text) <= _LONGEST_LITERAL else text
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return text
