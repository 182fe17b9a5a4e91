"""Reads files of boxes, polygons and keypoints into one cached table of objects."""
