"""Checks that the Trainer's language model does what the batches assume."""
