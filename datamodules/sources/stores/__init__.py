"""Moved to backends.py and archives.py."""
