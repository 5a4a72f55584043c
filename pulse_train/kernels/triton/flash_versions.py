"""The versions of FlashAttention: 2 is part of torch, and 3 and 4 are packages of their own.

torch has adapters that give 3 and 4 the signatures of its own two operators. We call the adapters
directly. `activate_flash_attention_impl` would put them under all attention in the process: under
the reference that checks them, and under attention dropout, which they refuse.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

#: By the GPU's major compute capability, the versions that run on it, with the fastest first.
_VERSIONS = {9: (3, 4), 10: (4,)}
#: The newer versions are tuned for heads of at least this size.
_NARROWEST = 64


class Flash(NamedTuple):
    """The two passes of one version, with the signatures of torch's operators."""

    forward: Callable[..., tuple[Tensor, ...]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


def takes_head_size(size: int) -> bool:
    return size % 8 == 0 and size <= 256


def newer_versions(capability: tuple[int, int], head_size: int) -> list[int]:
    """The installed versions that should be faster than torch's own, with the fastest first."""
    if head_size < _NARROWEST or not takes_head_size(head_size):
        return []
    return list(filter(_is_installed, _VERSIONS.get(capability[0], ())))


@cache
def load(version: int) -> Flash:
    """A package that was built for another torch may raise any error here."""
    if version == 2:
        # These operators are private. `varlen_attn`'s backward pass cannot take a merged output.
        aten = torch.ops.aten
        return Flash(aten._flash_attention_forward, aten._flash_attention_backward)
    name = f"fa{version}"
    adapter = import_module(f"torch.nn.attention._{name}")
    if current_flash_attention_impl() != name.upper():
        # Registering imports the package for the adapter, which still has it afterwards.
        getattr(adapter, f"register_flash_attention_{name}")().remove()
    forward = getattr(adapter, f"_{name}_flash_attention_forward_impl")
    backward = getattr(adapter, f"_{name}_flash_attention_backward_impl")
    return Flash(forward, backward)


def _is_installed(version: int) -> bool:
    if version == 3:
        return find_spec("flash_attn_interface") is not None
    # Version 4 shares the module `flash_attn` with version 2, so only its distribution tells.
    return any(metadata.distributions(name="flash-attn-4"))
