"""Estimates of the memory and the traffic of a layout, made without running it."""
