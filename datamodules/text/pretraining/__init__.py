"""Token files and tokenised text, cut into windows for pretraining."""
