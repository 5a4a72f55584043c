"""The options that say how replies are scored."""

from dataclasses import dataclass

from pulse_train.config.options import Options, option


@dataclass(kw_only=True)
class RewardOptions(Options):
    """rewards"""

    reward: list[str] = option(
        [],
        "score sampled replies with exact_match, json_match, tool_call_match, math, or a function "
        "in TRL's signature",
        "NAME|FILE.py:FUNCTION",
    )
    reward_weights: list[float] = option(
        [], "each reward's weight in their sum (default: 1 for each)", "X"
    )
    reward_timeout: float = option(
        60.0,
        "the time limit for one call of a reward function",
        "SECONDS",
        above=0,
        maximum=86400,
    )
