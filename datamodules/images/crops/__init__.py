"""From the cache to a batch of uint8 crops. Start at `source`."""
