"""Moved to `order`."""

from datamodules.loading.order import BLOCKS_MIXED, BlockShuffle, shuffled_blocks

__all__ = ["BLOCKS_MIXED", "BlockShuffle", "shuffled_blocks"]
