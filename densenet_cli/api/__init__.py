"""The classes and functions of the public library interface."""
