"""Moved to datamodules.sources.backends. This module goes once nothing imports it."""

from datamodules.sources.backends import COPY, local_cache, open_copy  # noqa: F401
