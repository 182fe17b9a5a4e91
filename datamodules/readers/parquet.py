"""Rows in parquet."""

from datamodules.sources.hub import load_parquet
from datamodules.sources.parquet import open_parquet
from datamodules.sources.records import PARQUET_FORMATS

__all__ = ["PARQUET_FORMATS", "load_parquet", "open_parquet"]
