"""Text for language models: reading records, chat templates, tokenising and packing."""
