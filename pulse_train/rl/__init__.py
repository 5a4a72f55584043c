"""Rewards for sampled replies. This package imports no torch, and knows no command."""
