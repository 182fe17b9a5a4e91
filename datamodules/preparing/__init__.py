"""From a kind of data to its splits: open, check, drop, split and measure."""
