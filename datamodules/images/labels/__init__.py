"""Classes and values: from class folders, file names or the columns of a table."""
