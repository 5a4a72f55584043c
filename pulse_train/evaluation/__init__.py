"""What the ranks of `eval` and `generate` do: they run a model on data, and do not train it."""
