"""From accumulated gradients to new weights.

`step` reduces the gradients, takes their norm and clips them, for each kind of `trained_weights`.
`update_rules` then applies `adamw`, at the rate that `schedule` gives.
"""
