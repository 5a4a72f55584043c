"""The DeepSpeed engines, behind one interface."""
