"""Finding and reading users' files."""
