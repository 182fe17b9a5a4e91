"""Loading from an `IterableDataset`, which does its own reading, shuffling and saving of state."""
