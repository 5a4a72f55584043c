"""From files to the samples of each step. Imports neither DeepSpeed nor torch.distributed."""
