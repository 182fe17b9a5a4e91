"""From the user's files to the table of samples.

`roots` tells what was given, `listing` lists its images, a kind's readers give `Annotations`,
`join` matches those to the images, and `table` keeps the result in the cache.
"""
