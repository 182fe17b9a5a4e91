"""One decoder for each format that needs its own, and the steps that they share."""
