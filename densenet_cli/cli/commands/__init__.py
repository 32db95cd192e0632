"""One module per command: parse, call, render. Each imports NumPy only when it runs."""
