"""The cache: folders of flat, memory-mapped files that are whole and current, or are rebuilt."""

from datamodules.cache.blobs import Blobs, write_blobs
from datamodules.cache.checksums import DamagedCacheError, digest, file_stamp, ranges
from datamodules.cache.drafts import Draft
from datamodules.cache.entries import Entry, address_of
from datamodules.cache.mapped import Mapped, Spans
from datamodules.cache.root import Cache
from datamodules.cache.units import Unit, UnitResult, stable_groups

__all__ = [
    "Blobs",
    "Cache",
    "DamagedCacheError",
    "Draft",
    "Entry",
    "Mapped",
    "Spans",
    "Unit",
    "UnitResult",
    "address_of",
    "digest",
    "file_stamp",
    "ranges",
    "stable_groups",
    "write_blobs",
]
