"""Moved to datamodules.common.access. This module goes once nothing imports it."""

from datamodules.common.access import refuse_url_as_path, without_credentials  # noqa: F401
