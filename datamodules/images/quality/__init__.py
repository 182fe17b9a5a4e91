"""Judgement calls on images: faults, near-duplicates and suspect labels."""
