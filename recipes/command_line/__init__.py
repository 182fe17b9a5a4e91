"""The `datamodules` command, which the recipe scripts share."""
