"""Training and fine-tuning. `train.train` is the entry point."""
