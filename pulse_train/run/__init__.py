"""The run directory, its lock, and the point from which a run resumes."""
