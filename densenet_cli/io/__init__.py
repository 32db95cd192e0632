"""Streams, atomic writes, .npy and .npz files, and pickles that are never executed."""
