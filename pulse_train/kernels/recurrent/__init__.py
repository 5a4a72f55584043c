"""The kernels of recurrent layers over a prefix tree: a short convolution and the delta rule."""
