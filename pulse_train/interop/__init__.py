"""Reading what users bring from other tools: their flags, their keys and DeepSpeed's config files.

Everything here ends in a `TrainConfig`. Like `config`, this package imports nothing heavy.
"""
