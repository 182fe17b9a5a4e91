"""What a checkpoint holds of a DataModule."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.rest_of_epoch import StepShape

STATE_VERSION = 1
_STEP_SHAPE = ("the number of ranks", "batch_size", "accumulate_grad_batches")


@dataclass(frozen=True)
class Restored:
    """A DataModule's state. With no checkpoint loaded, it is empty.

    Attributes:
        seed: The seed of the run.
        settings: Everything that shaped the training batches, as text for comparing.
        metadata: What the model was built for, such as the classes and the image size.
        statistics: What was measured on the training split.
    """

    seed: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    statistics: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        if state["version"] > STATE_VERSION:
            raise DataError("This checkpoint is from a newer release of datamodules. Upgrade it.")
        return cls(state["seed"], state["settings"], state["facts"], state["statistics"])

    def state(self) -> dict[str, Any]:
        """The plain values that go into a checkpoint."""
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "settings": dict(self.settings),
            "statistics": dict(self.statistics),
            "facts": dict(self.metadata),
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


def refuse_changes(
    saved: Mapping[str, str], current: Mapping[str, str], mid_epoch: bool
) -> tuple[StepShape, StepShape] | None:
    """Say what keeps a resumed run from seeing the samples of an unbroken one.

    Returns:
        The old and the new shape of a step, if an epoch is to be finished in another shape.
    """
    shapes, remedy = None, "Undo the change"
    then, now = _step_shape(saved), _step_shape(current)
    if then and now and then != now:
        if then.samples != now.samples:
            remedy = f"Keep ranks x batch_size x accumulation at {then.samples} (it is now {now})"
        elif mid_epoch:
            shapes, saved = (then, now), {k: v for k, v in saved.items() if k not in _STEP_SHAPE}
    # Settings that only one side has come from another release, and do not count.
    changes = "; ".join(
        f"{name} was {saved[name]} and is now {value}"
        for name, value in current.items()
        if saved.get(name, value) != value
    )
    if changes and mid_epoch:
        raise DataError(
            f"This checkpoint is from the middle of an epoch, and {changes}. The epoch cannot be "
            f"finished like that. {remedy}, resume from the end of an epoch, or load only "
            "the weights with load_from_checkpoint."
        )
    if changes:
        rank_zero_warn(printable(f"Batches will differ from an unbroken run's: {changes}."))
    return shapes


def _step_shape(settings: Mapping[str, str]) -> StepShape | None:
    numbers = [settings.get(name, "") for name in _STEP_SHAPE]
    return StepShape(*map(int, numbers)) if all(map(str.isdecimal, numbers)) else None
