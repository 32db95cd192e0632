"""These tests run the kernels in Triton's interpreter, so they need no GPU."""

import os
from dataclasses import replace
from importlib import import_module

# Triton reads this when a kernel is defined, so it must be set before any is imported.
os.environ["TRITON_INTERPRET"] = "1"

# The interpreter computes an overflow check for every integer operation, but reports it only in
# debug mode. That is half of its time.
builder = import_module("triton.runtime.interpreter").interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)
