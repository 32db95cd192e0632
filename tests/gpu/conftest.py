"""These tests need an NVIDIA GPU. They fail without one, and run only when named."""

import torch

# The PyTorch oracle must compute in real float32.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False
