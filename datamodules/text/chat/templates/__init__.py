"""Rendering a chat with a model's template, and finding what has loss."""
