"""Megatron-DeepSpeed's programming interface, over `pulse_train`.

Importing this package adds `megatron.model`, `megatron.training` and the other names that
`docs/migrating.md` lists to the `megatron` namespace. Those names are public; this package's own
modules are not.
"""

from megatron_patches.names import install
from pulse_train.launch.openmp import limit_spinning

limit_spinning()
install()
