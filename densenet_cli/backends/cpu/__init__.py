"""The CPU backend: NumPy calls on preallocated buffers, planned once for each shape."""
