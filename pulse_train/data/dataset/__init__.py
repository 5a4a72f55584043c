"""From stored tokens to the examples of each step: select, mix, shuffle and pack.

`loading` tokenizes the sources. `selection` picks the records of each set, and `overlong` fits
their samples to the sequence length, which gives a `Corpus`. `sampler` turns that into steps: an
`epoch` draws the examples by the `mixture`'s weights, shuffles them and packs them into sequences,
and each step takes the next few packs. `account` counts every record on the way.
"""
