"""The C kernels of a decode step. They are built only for a model that samples.

No row's result depends on the other rows or on the number of threads, down to the last bit.
"""

PACKAGE = "decoding"
