"""Read CSV label files: find their images, labels, splits and groups."""
