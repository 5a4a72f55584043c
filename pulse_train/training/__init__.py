"""The built-in training loop: its sources of examples, its validation and its ways to stop."""
