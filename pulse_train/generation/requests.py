"""What a sampler is asked for, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

#: Given a reply's ids so far, returns how many of them to keep, or None if the reply goes on.
#: It is asked only every few tokens, so it must name the earliest end among the ids.
FindEnd = Callable[[Sequence[int]], int | None]


@dataclass(frozen=True)
class SamplingParams:
    """How replies are drawn. The filters apply in transformers' order: top-k, top-p, min-p."""

    #: The number of replies to each prompt.
    num_generations: int = 1
    #: 0 takes the likeliest token.
    temperature: float = 1.0
    #: 0 keeps all tokens.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_completion_length: int = 256
    #: A reply ends with the first of these tokens.
    stop_ids: tuple[int, ...] = ()
    seed: int = 0


@dataclass(frozen=True)
class Request:
    """A prompt to reply to."""

    ids: Sequence[int]
    #: Names the prompt for the random draws. Equal prompts with equal keys get equal replies.
    key: int
    #: A limit for this prompt's replies, if it is lower than that of the `SamplingParams`.
    max_completion_length: int | None = None


@dataclass(frozen=True)
class Completion:
    """One reply."""

    #: The new tokens, with the stop token if there was one.
    ids: list[int]
    #: For each token, its log-probability at the sampling temperature (1 if greedy), before top-k,
    #: top-p and min-p.
    log_probs: list[float]
    #: "length" if the reply was cut off, by `max_completion_length` or the model's last position.
    finish_reason: Literal["stop", "length"]
