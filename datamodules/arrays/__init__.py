"""Arrays in files or in memory, read in place: opening, cleaning, statistics and batches."""
