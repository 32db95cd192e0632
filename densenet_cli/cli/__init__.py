"""The command line. Only it knows Typer, rich and matplotlib."""
