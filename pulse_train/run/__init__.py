"""The stored side of a run: its directory and lock, its resume point, its saves and its export.

A run starts with `lock.DirectoryOpener` and `resume_point.find_resume_point`. Once the config is
resolved, `run.Run` checks that the checkpoint fits, and then saves and exports.
"""
