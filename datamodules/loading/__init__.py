"""From row numbers to batches: plan, read, move, finish. Shared by every DataModule."""
