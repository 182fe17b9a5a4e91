"""Finds the files, data sets and lists that rows come from."""

from datamodules.sources.origins import Namer, Origin, find_origins, refuse_missing
from datamodules.sources.records import FORMATS, read_file

__all__ = ["FORMATS", "Namer", "Origin", "find_origins", "read_file", "refuse_missing"]
