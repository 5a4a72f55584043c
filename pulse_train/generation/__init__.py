"""Sampling from the training model: the key-value cache, the scheduler and the choice of a token.

It works on token ids alone. `requests.py` has what goes in and comes out, and imports no torch.
"""
