"""Whole networks in inference mode."""
