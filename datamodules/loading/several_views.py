"""Moved to `augmented`."""

from datamodules.loading.augmented import ViewsSource

__all__ = ["ViewsSource"]
