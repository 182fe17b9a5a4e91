"""Segmentation masks, from their files to batches. Start at `kind`."""
