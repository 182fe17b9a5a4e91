"""From the user's files to the table of samples.

`roots` tells what was given, and `listing` lists its images. A kind declares a `reading`, which
gives `Annotations`, perhaps from `user_tables`. `join` matches those to the images, `splits` gives
each image its split, and `table` keeps the result in the cache.
"""
