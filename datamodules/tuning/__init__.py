"""Finding the best loader settings, and saying why a model waits for data."""
