"""Where a `File` may lie: on a disk, on a server, or in an archive."""
