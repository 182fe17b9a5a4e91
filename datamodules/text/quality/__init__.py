"""Checks on tokenised text: garbage, near-duplicates, overlap and a language model's loss."""
