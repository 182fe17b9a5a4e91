"""Moved to `loader`."""

from datamodules.loading.loader import BaseLoader, EpochCounter

__all__ = ["BaseLoader", "EpochCounter"]
