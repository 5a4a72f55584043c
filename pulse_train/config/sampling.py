"""The options that say how replies are drawn from a model. The names are TRL's."""

from dataclasses import dataclass

from pulse_train.config.options import Options, option


@dataclass(kw_only=True)
class SamplingOptions(Options):
    """sampling"""

    num_generations: int = option(1, "replies for each prompt", minimum=1, maximum=65536)
    max_completion_length: int = option(
        256, "the most tokens in a reply", minimum=1, aliases=("max_new_tokens",)
    )
    temperature: float | None = option(
        None,
        "0 always takes the likeliest token (default: 1, but 0 for a score of one reply for each "
        "prompt)",
        minimum=0,
    )
    top_k: int = option(0, "draw from this many of the likeliest tokens; 0: from all", minimum=0)
    top_p: float = option(
        1.0, "draw from the likeliest tokens that hold this much probability", above=0, maximum=1
    )
    min_p: float = option(
        0.0,
        "draw from tokens with at least this share of the likeliest one's probability",
        minimum=0,
        maximum=1,
    )
    stop: list[str] = option([], "stop strings: a reply ends before the first of them", "TEXT")
    stop_token_ids: list[int] = option(
        [], "tokens that end a reply, besides the model's own end tokens", "ID"
    )

    def identical_replies_warning(self) -> list[str]:
        """A line to print if all replies to a prompt must be the same."""
        if self.num_generations == 1 or (self.temperature != 0 and self.top_k != 1):
            return []
        cause = "--temperature 0" if self.temperature == 0 else "--top-k 1"
        return [
            f"WARNING: With {cause}, the {self.num_generations} replies to a prompt are identical. "
            "Raise it, or leave --num-generations out."
        ]

    def temperature_for(self, scoring: bool) -> float:
        """The temperature with its default settled. `scoring` is for `eval` and validation."""
        if self.temperature is not None:
            return self.temperature
        return 0.0 if scoring and self.num_generations == 1 else 1.0
