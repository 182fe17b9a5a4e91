"""The work on pixels, with every parameter already drawn."""
