"""Checkpoints, and the Hugging Face folder that is made from one."""
