"""Images with boxes, instance masks and keypoints."""
