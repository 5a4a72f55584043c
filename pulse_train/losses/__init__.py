"""The training objectives. Each is a subclass of `Loss`, and `objectives` chooses one."""
