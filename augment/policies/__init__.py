"""Augmentations that draw other operations for each image. Start at `layers`."""
