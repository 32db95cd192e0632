"""The array files that hold a dense block's input, kernels and output."""
