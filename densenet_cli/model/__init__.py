"""Shapes and weights of dense blocks and networks, and their lowering to typed operations."""
