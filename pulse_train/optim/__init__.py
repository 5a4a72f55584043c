"""The update rule, its learning rate schedule, and gradient clipping."""
