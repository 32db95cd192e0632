"""The definitions that every backend is tested against."""
