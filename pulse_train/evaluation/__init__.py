"""`pulse-train eval`: a model's loss and rewards on data, for whole sets and for each record."""
