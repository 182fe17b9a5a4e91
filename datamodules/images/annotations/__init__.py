"""Reads boxes, polygons and keypoints.

`finding` tells which files hold them, one reader for each format gathers them, and `objects` keeps
them in the table of samples.
"""
