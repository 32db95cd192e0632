"""One reader for each checkpoint container."""
