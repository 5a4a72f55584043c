"""A model on its ranks that can be trained and scored, and the public `Trainer` around it."""
