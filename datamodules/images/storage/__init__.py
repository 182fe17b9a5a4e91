"""Decoding each image once, into the cache. Start at `build`."""
