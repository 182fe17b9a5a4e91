"""Moved to `lightning_internals`."""

from datamodules.loading.lightning_internals import stop_as_on_sigterm

__all__ = ["stop_as_on_sigterm"]
