"""What every text augmentation has in common."""

from abc import ABC, abstractmethod

import numpy as np

from augment.base import Configured, generator
from augment.checks import AugmentError


class TextAugmentation(Configured, ABC):
    """An operation on one text: ``new_text = op(text, rng)``. A subclass writes `apply`."""

    def __call__(self, text: str, rng: np.random.Generator | None = None) -> str:
        """A variant of `text`, or `text` itself if nothing in it can be changed safely.

        Args:
            text: The text.
            rng: The source of every draw. Left out, `torch.manual_seed` governs.
        """
        if not isinstance(text, str):
            raise AugmentError(f"{type(self).__name__} takes a str, but got {type(text).__name__}.")
        return self.apply(text, generator(rng))

    @abstractmethod
    def apply(self, text: str, rng: np.random.Generator) -> str:
        """A variant of `text`."""

    def fingerprint(self) -> str:
        """Text that changes whenever the variants would, for use in a cache key."""
        return repr(self)
