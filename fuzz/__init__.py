"""Fuzzers for the parsers that see users' bytes. They are run by hand, outside CI."""
