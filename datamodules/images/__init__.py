"""Reading, storing and cropping images."""
