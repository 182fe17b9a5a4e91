"""Reads boxes, polygons and keypoints.

`finding` tells which files hold them, one reader for each format fills `rows`, and `objects` reads
those rows back from the table of samples.
"""
