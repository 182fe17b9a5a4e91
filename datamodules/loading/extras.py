"""Moved to `augmented`."""

from datamodules.loading.augmented import WithExtras

__all__ = ["WithExtras"]
