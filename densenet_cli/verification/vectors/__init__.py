"""Seeded test vectors. A seed gives the same bytes on every machine."""
