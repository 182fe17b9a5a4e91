"""Images with captions. It stands on both `images` and `text`."""
