"""Moved to datamodules.sources.files. This module goes once nothing imports it."""

from datamodules.sources.files import ListedFiles  # noqa: F401
