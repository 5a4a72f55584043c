"""The kernels of a decode step in plain torch. `kernels.decode` documents them."""
