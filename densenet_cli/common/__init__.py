"""Array, shape, progress and threading utilities that every package may import."""
