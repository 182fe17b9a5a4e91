"""The cache: folders of flat, memory-mapped files that are whole and current, or are rebuilt."""

from datamodules.cache.entries import Cache, Draft, Entry, digest, file_stamp
from datamodules.cache.mapped import Mapped

__all__ = ["Cache", "Draft", "Entry", "Mapped", "digest", "file_stamp"]
