"""`pulse-train eval`: the loss of a model on data, for whole sets and for each record."""
