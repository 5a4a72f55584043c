"""Choosing a run's settings: the estimator, `init`'s rules, the defaults and the summary."""
