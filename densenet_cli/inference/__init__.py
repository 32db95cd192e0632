"""The jobs that run a block or a network on files: run, predict, evaluate and attribute."""
