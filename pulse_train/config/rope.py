"""The options for context length."""

from dataclasses import dataclass
from typing import Literal

from pulse_train.config.options import Options, option

ROPE_FIELDS = ("rope_scaling", "rope_scaling_factor", "rotary_base")


@dataclass(kw_only=True)
class RopeOptions(Options):
    """context length"""

    rope_scaling: Literal["linear", "dynamic", "yarn", "llama3"] | None = option(
        None, "RoPE scaling: extend the model's context by scaling its rotary embedding in this way"
    )
    rope_scaling_factor: float | None = option(
        None,
        "the factor of RoPE scaling (default: the least whole number that reaches --seq-length)",
        "FACTOR",
        minimum=1,
    )
    rotary_base: float | None = option(
        None,
        "RoPE's theta, the rotary embedding's base; a larger one than the model's allows any "
        "--seq-length",
        "THETA",
        above=1,
        aliases=("rope_theta",),
    )
