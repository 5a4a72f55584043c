"""Kernels in C for fp32 on x86 processors. Each has a twin in torch for everywhere else."""
