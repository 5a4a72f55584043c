"""The C kernels of recurrent layers."""

PACKAGE = "recurrent"
