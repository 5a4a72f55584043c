"""Estimates the memory and the time of a run, without running it.

A `Job` is the work: a model, a sequence length and a batch size. A `Candidate` is one way to run
it: a parallel layout, a micro-batch size and the ways of saving memory. `candidates` lists those
that the user's flags allow, `search` estimates each one, and `ranking` picks among them.

The sizes come from the real model, built on the meta device (`sizes`, `blocks`). `memory` adds up
`activations` and what `zero` holds. `speed` turns a step's `work` into traffic and seconds.
"""
