"""Golden directories: an input, its kernels, the expected output and a manifest."""
