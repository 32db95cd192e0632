"""Golden files, and the comparison of another implementation's output with them."""
