"""`Trainer`, and the way from examples to forward steps."""
