"""The user's own `Dataset` or stream as a kind of data."""
