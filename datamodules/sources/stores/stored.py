"""Moved to datamodules.sources.backends. This module goes once nothing imports it."""

from datamodules.sources.backends import BROKEN_LINK, size_in  # noqa: F401
